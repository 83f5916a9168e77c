"""Rules that turn standard nodes into ours, one module for each family."""
