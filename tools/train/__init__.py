"""Implements `ortgrad train`: reads the data, adapts the model to it, and runs the epochs."""
