"""Elementwise programs, their reductions, and random noise."""
