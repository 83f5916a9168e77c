"""The fused and supporting operators of `ai.ortgrad.internal`."""
