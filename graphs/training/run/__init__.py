"""Runs a trainer's graphs, and holds its state."""
