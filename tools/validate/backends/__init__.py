"""The backends that `validate` can test: our own kernels, another provider, or a trace."""
