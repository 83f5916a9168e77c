"""Judges the outputs of a whole run against what rounding can do to the model."""
