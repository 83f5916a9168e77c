"""Checks the mathematics of a gradient graph against finite differences in float64."""
