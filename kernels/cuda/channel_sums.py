"""Sums over each channel of a tensor, for batch norm and for the gradient of a bias."""

import dataclasses

import numpy as np

from ortgrad.kernels.cuda.channel_walks import ChannelShape, has_planes, walk_columns, walk_planes
from ortgrad.kernels.cuda.clamp import clamp_struct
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
from ortgrad.kernels.cuda.streaming import LOADS, threads_for, vector_width

SUMS_BYTES = 16  # The largest struct that threads merge through shared memory.

_FLOATS = {"Moments": 4, "Products": 2}


@dataclasses.dataclass(frozen=True)
class Partials:
    """A few sums for each channel. With no parts, every total is zero."""

    channels: int
    parts: int = 0
    buffer: Buffer = dataclasses.field(default_factory=lambda: null(np.float32))

    def finish(self, plan: Plan, kernel: Kernel, *arguments: Argument) -> None:
        """Launches a kernel that calls merge_parts."""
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
class Gate:
    """The gradient of a clamp whose result was `y`. `kept` receives it. Either may be null."""

    y: Buffer
    kept: Buffer
    clamp: Struct

    @classmethod
    def open(cls, data: Buffer) -> "Gate":
        return cls(null(data.dtype), null(data.dtype), clamp_struct({}))


def plan_channel_totals(plan: Plan, data: Buffer, channels_last: bool, totals: Buffer) -> None:
    """Writes the float32 sum of each channel."""
    if data.size == 0:
        plan.zero(totals)
        return
    shape = ChannelShape.of(data.shape, channels_last)
    partials = plan_products(plan, shape, null(data.dtype), data, Gate.open(data), null(np.float32))
    partials.finish(plan, Kernel("channel_totals.cu", "finish_totals"), totals)


def plan_moments(plan: Plan, shape: ChannelShape, x: Buffer) -> Partials:
    return _plan_sums(plan, shape, "Moments", x, null(x.dtype), Gate.open(x), null(np.float32))


def plan_products(
    plan: Plan, shape: ChannelShape, x: Buffer, dy: Buffer, gate: Gate, mean: Buffer
) -> Partials:
    """The sums of the gated dy, and of that times x - mean unless x is null."""
    return _plan_sums(plan, shape, "Products", x, dy, gate, mean)


def _plan_sums(
    plan: Plan, shape: ChannelShape, sums: str, x: Buffer, dy: Buffer, gate: Gate, mean: Buffer
) -> Partials:
    tensors = [tensor for tensor in (x, dy, gate.y, gate.kept) if tensor.slot is not None]
    if has_planes(shape, x):
        name, walk, per_thread = "sum_planes", walk_planes(plan.hardware, shape, *tensors), 1
    else:
        name, walk = "sum_columns", walk_columns(plan.hardware, shape, *tensors)
        per_thread = vector_width(x)
    buffer = plan.workspace((shape.channels, walk.parts, _FLOATS[sums]), np.float32)
    plan.launch(
        Kernel("channel_sums.cu", f"{name}<{cpp_type(x.dtype)}, {sums}>"),
        walk.grid,
        [walk.threads],
        walk.struct,
        x,
        dy,
        gate.y,
        gate.kept,
        gate.clamp,
        mean,
        buffer,
        shared_bytes=walk.threads * per_thread * _FLOATS[sums] * buffer.dtype.itemsize,
    )
    return Partials(shape.channels, walk.parts, buffer)
