"""Passes that bring a graph into its simplest form, so that later ones match few patterns."""
