"""What `validate` can judge: our own kernels, another provider, or a trace."""
