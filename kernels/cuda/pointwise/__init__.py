"""Pointwise and Reduce, as kernels around code that is generated from the program, and Noise."""

from ortgrad.kernels.cuda.pointwise.map import plan_pointwise
from ortgrad.kernels.cuda.pointwise.noise import plan_noise
from ortgrad.kernels.cuda.pointwise.reduce import plan_reduce

__all__ = ["plan_noise", "plan_pointwise", "plan_reduce"]
