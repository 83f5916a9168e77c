"""The axes along which several strided tensors are walked together: the host's side of axes.cuh."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ortgrad.kernels.cuda.include.streaming import wide_divisor
from ortgrad.kernels.cuda.plan import Struct, cpp_type, divisor

# Offsets below this use 32-bit indices. It is half of an int's range, because a kernel's last
# threads count past the end.
NARROW_LIMIT = 2**30

IndexType = type[np.int32] | type[np.int64]


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # One for each tensor.


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Merges adjacent axes wherever every tensor allows it. Both lists start at the innermost."""
    result: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if result and axis.strides == tuple(result[-1].extent * s for s in result[-1].strides):
            result[-1] = Axis(result[-1].extent * axis.extent, result[-1].strides)
        else:
            result.append(axis)
    return result


def in_packs(axes: Sequence[Axis], width: int, counts: Sequence[int]) -> list[Axis]:
    """Rescales the axes for vector accesses.

    A step then takes `width` places of the innermost axis, and counts[i] elements of tensor i.
    """
    if width == 1:
        return list(axes)
    inner = Axis(axes[0].extent // width, tuple(stride * width for stride in axes[0].strides))
    return [
        Axis(extent, tuple(s // count for s, count in zip(strides, counts, strict=True)))
        for extent, strides in (inner, *axes[1:])
    ]


def count_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def index_type(axes: Sequence[Axis]) -> IndexType:
    reach = sum(axis.extent * max(map(abs, axis.strides)) for axis in axes)
    return np.int32 if max(count_of(axes), reach) < NARROW_LIMIT else np.int64


def axes_struct(axes: Sequence[Axis], tensors: int, index: IndexType, least: int = 1) -> Struct:
    """Builds the `Axes` of axes.cuh, padded with axes of extent 1 to a rank of `least`."""
    axes = [*axes, *[Axis(1, (0,) * tensors)] * (least - len(axes))]
    extent_struct = divisor if index is np.int32 else wide_divisor
    return Struct(
        f"Axes<{cpp_type(index)}, {len(axes)}, {tensors}>",
        count=index(count_of(axes)),
        extents=[extent_struct(max(axis.extent, 1)) for axis in axes],
        strides=np.array([stride for axis in axes for stride in axis.strides], index),
    )


def ceil_log2(value: int) -> int:
    return max(value - 1, 0).bit_length()
