"""How blocks divide a tensor among its channels. channel_walks.cuh describes the two ways."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ortgrad.kernels.cuda.include.streaming import (
    LOADS,
    THREADS,
    WARP,
    even_share,
    extent,
    threads_for,
    vector_width,
)
from ortgrad.kernels.cuda.plan import Buffer, Hardware, Struct, ceil_div, divisor
from ortgrad.opset.core.errors import require

_PLANE_BLOCKS, _COLUMN_BLOCKS = 3, 2  # How many blocks a multiprocessor holds at once.
_PLANE_WAVES = 4  # With this many waves of blocks, a last partial wave costs little.
_SHORTEST_PLANE = 4  # In vectors. Shorter planes would have too many masked vectors.
_TILE_LANES = 16  # Wider tiles leave more partial sums, and narrower ones read shorter bursts.
_SECTOR_VECTORS = 2


@dataclasses.dataclass(frozen=True)
class ChannelShape:
    outer: int
    channels: int
    inner: int

    @classmethod
    def of(cls, shape: Sequence[int], channels_last: bool) -> "ChannelShape":
        if channels_last:
            return cls(math.prod(shape[:-1]), shape[-1], 1)
        return cls(shape[0], shape[1], math.prod(shape[2:]))

    @property
    def per_channel(self) -> int:
        return self.outer * self.inner


@dataclasses.dataclass(frozen=True)
class Walk:
    struct: Struct
    grid: tuple[int, int]
    threads: int
    parts: int  # The partial sums that it leaves for each channel.


def has_planes(shape: ChannelShape, data: Buffer) -> bool:
    return shape.inner >= _SHORTEST_PLANE * vector_width(data)


def channel_vectors(shape: ChannelShape, data: Buffer) -> int:
    """Counts the vectors that touch one channel's planes, at the planes' worst alignment."""
    width = vector_width(data)
    return shape.outer * ceil_div(shape.inner + width - math.gcd(shape.inner, width), width)


def walk_planes(hardware: Hardware, shape: ChannelShape, *tensors: Buffer) -> Walk:
    vectors = channel_vectors(shape, tensors[0])
    require(vectors < 2**31, f"a channel of {shape.per_channel} elements is too large for the GPU")
    threads = threads_for(ceil_div(vectors, LOADS))
    turns = ceil_div(vectors, threads * LOADS)
    wanted = ceil_div(_PLANE_WAVES * _PLANE_BLOCKS * hardware.multiprocessors, shape.channels)
    slices = ceil_div(turns, ceil_div(turns, wanted))
    struct = Struct(
        "Planes",
        extent=extent(*tensors),
        outer_stride=np.int64(shape.channels * shape.inner),
        inner=np.int64(shape.inner),
        per_plane=divisor(vectors // shape.outer),
        vectors=np.uint32(vectors),
    )
    return Walk(struct, (shape.channels, slices), threads, slices)


def walk_columns(hardware: Hardware, shape: ChannelShape, *tensors: Buffer) -> Walk:
    width = vector_width(tensors[0])
    period = math.lcm(shape.channels * shape.inner, _SECTOR_VECTORS * width)
    require(period < 2**31, f"{shape.channels} channels are too many for the GPU")
    lanes = vectors = period // width
    if vectors > WARP:
        lanes = _SECTOR_VECTORS * even_share(
            vectors // _SECTOR_VECTORS, _TILE_LANES // _SECTOR_VECTORS
        )
    tiles = ceil_div(vectors, lanes)
    depth = ceil_div(tensors[0].size, period * LOADS)
    rows = min(THREADS // lanes, depth)
    turns = ceil_div(depth, rows)
    # Launch a single wave of blocks, because more would only leave more partial sums.
    slices = min(turns, max(1, _COLUMN_BLOCKS * hardware.multiprocessors // tiles))
    struct = Struct(
        "Columns",
        extent=extent(*tensors),
        period=np.int64(period),
        turns=np.int64(turns),
        lanes=np.uint32(lanes),
        rows=np.uint32(rows),
        inner=divisor(shape.inner),
        channels=divisor(shape.channels),
    )
    return Walk(struct, (tiles, slices), lanes * rows, slices * period // shape.channels)
