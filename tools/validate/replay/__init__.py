"""Judges recorded tensors by replaying each node, or span of nodes, in float64."""
