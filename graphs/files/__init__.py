"""Reads and writes models, so that no file is lost."""
