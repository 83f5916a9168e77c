"""Nearest and linear resizing, and their gradients."""
