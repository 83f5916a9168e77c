"""Kernel selection, which moves standard nodes onto our operators."""
