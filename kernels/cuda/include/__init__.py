"""Headers that every family of kernels shares, and the Python that fills in their structs."""
