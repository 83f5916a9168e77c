"""Batch norm and its gradient, public and fused."""
