"""Reads the examples of a folder: pictures with a class each, or with a mask each."""
