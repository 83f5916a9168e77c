"""Builds the graphs that a trainer runs and exports."""
