"""Convolution in its three directions, public and fused."""
