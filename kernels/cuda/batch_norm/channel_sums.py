"""Sums over each channel of a tensor, for batch norm and for the gradient of a bias."""

import dataclasses

import numpy as np

from ortgrad.kernels.cuda.batch_norm.channel_walks import (
    ChannelShape,
    has_planes,
    walk_columns,
    walk_planes,
)
from ortgrad.kernels.cuda.include.clamp import clamp_struct
from ortgrad.kernels.cuda.include.streaming import LOADS, threads_for, vector_width
from ortgrad.kernels.cuda.plan import (
    Argument,
    Buffer,
    Kernel,
    Plan,
    Struct,
    ceil_div,
    cpp_type,
    null,
)

SUMS_BYTES = 16  # The largest struct that threads merge through shared memory.

_FLOATS = {"Moments": 4, "GradientSums": 2}


@dataclasses.dataclass(frozen=True)
class Partials:
    """A few sums for each channel. With no parts, every total is zero."""

    channels: int
    parts: int = 0
    buffer: Buffer = dataclasses.field(default_factory=lambda: null(np.float32))

    def finalize(self, plan: Plan, kernel: Kernel, *arguments: Argument) -> None:
        """Launches a kernel that merges these sums with merge_parts, a block for each channel."""
        threads = threads_for(ceil_div(self.parts, LOADS))
        plan.launch(
            kernel,
            [self.channels],
            [threads],
            self.buffer,
            np.int64(self.parts),
            *arguments,
            shared_bytes=threads * SUMS_BYTES,
        )


@dataclasses.dataclass(frozen=True)
class ActivationMask:
    """The gradient of a clamp whose output was `y`. It is stored in `masked_dy`, unless null.

    A null `y` lets all of dY through.
    """

    y: Buffer
    masked_dy: Buffer
    clamp: Struct

    @classmethod
    def none(cls, data: Buffer) -> "ActivationMask":
        return cls(null(data.dtype), null(data.dtype), clamp_struct({}))


def plan_channel_totals(plan: Plan, data: Buffer, channels_last: bool, totals: Buffer) -> None:
    """Writes the float32 sum of each channel."""
    if data.size == 0:
        plan.zero(totals)
        return
    shape = ChannelShape.of(data.shape, channels_last)
    partials = plan_gradient_sums(
        plan, shape, null(data.dtype), data, ActivationMask.none(data), null(np.float32)
    )
    partials.finalize(plan, Kernel("batch_norm/channel_totals.cu", "finalize_totals"), totals)


def plan_moments(plan: Plan, shape: ChannelShape, x: Buffer) -> Partials:
    return _plan_sums(
        plan, shape, "Moments", x, null(x.dtype), ActivationMask.none(x), null(np.float32)
    )


def plan_gradient_sums(
    plan: Plan,
    shape: ChannelShape,
    x: Buffer,
    dy: Buffer,
    activation_mask: ActivationMask,
    mean: Buffer,
) -> Partials:
    """Plans the sums of the masked dy, and of that times x - mean unless x is null."""
    return _plan_sums(plan, shape, "GradientSums", x, dy, activation_mask, mean)


def _plan_sums(
    plan: Plan,
    shape: ChannelShape,
    sums: str,
    x: Buffer,
    dy: Buffer,
    activation_mask: ActivationMask,
    mean: Buffer,
) -> Partials:
    tensors = [
        tensor
        for tensor in (x, dy, activation_mask.y, activation_mask.masked_dy)
        if tensor.slot is not None
    ]
    if has_planes(shape, x):
        name, walk, per_thread = "sum_planes", walk_planes(plan.hardware, shape, *tensors), 1
    else:
        name, walk = "sum_columns", walk_columns(plan.hardware, shape, *tensors)
        per_thread = vector_width(x)
    buffer = plan.workspace((shape.channels, walk.parts, _FLOATS[sums]), np.float32)
    plan.launch(
        Kernel("batch_norm/channel_sums.cu", f"{name}<{cpp_type(x.dtype)}, {sums}>"),
        walk.grid,
        [walk.threads],
        walk.struct,
        x,
        dy,
        activation_mask.y,
        activation_mask.masked_dy,
        activation_mask.clamp,
        mean,
        buffer,
        shared_bytes=walk.threads * per_thread * _FLOATS[sums] * buffer.dtype.itemsize,
    )
    return Partials(shape.channels, walk.parts, buffer)
