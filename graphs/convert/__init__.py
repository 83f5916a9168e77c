"""Converts standard nodes into ours and back, and chooses their types."""
