"""Each operator as a function on NumPy or CuPy arrays. Keyword arguments are its attributes."""

from ortgrad.graphs.runtime.ops import (
    batch_norm_mixed,
    batch_norm_mixed_grad,
    conv_dgrad,
    conv_fprop,
    conv_wgrad,
    nearest_interp,
    nearest_interp_grad,
)

__all__ = [
    "batch_norm_mixed",
    "batch_norm_mixed_grad",
    "conv_dgrad",
    "conv_fprop",
    "conv_wgrad",
    "nearest_interp",
    "nearest_interp_grad",
]
