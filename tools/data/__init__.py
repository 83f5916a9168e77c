"""Reads examples from .npz files and folders, and prepares them as batches for a model."""
