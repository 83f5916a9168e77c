"""Evaluates whole models in float64."""
