"""The end of a model: what its outputs mean, and the layer that gives the classes."""
