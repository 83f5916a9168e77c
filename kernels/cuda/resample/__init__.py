"""Resizing and pooling: gathers through a table for each axis, with one writer for each result."""
