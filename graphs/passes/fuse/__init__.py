"""Passes that merge neighbouring nodes, so that fewer tensors go through memory."""
