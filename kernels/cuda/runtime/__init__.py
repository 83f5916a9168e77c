"""Runs plans on a GPU: compilation, memory, launches and the hooks of the execution provider."""
