"""Measures how well a model does on examples, for validation and for `ortgrad evaluate`."""
