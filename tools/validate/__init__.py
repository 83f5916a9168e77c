"""The validator, which finds the node of a model that computes a wrong result."""
