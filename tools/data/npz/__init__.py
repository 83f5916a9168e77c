"""Reads the examples of an .npz file, which may be larger than memory."""
