"""Damaged input, made at random from seeds."""
