"""Reverse-mode differentiation of a graph, from a table of rules."""
