"""Plans strided copies and fills."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortgrad.kernels.cuda.include.axes import (
    Axis,
    axes_struct,
    ceil_log2,
    count_of,
    in_packs,
    index_type,
    merged,
)
from ortgrad.kernels.cuda.include.streaming import LOADS, THREADS
from ortgrad.kernels.cuda.plan import (
    VECTOR_BYTES,
    Buffer,
    Kernel,
    Plan,
    Struct,
    ceil_div,
    cpp_type,
)

_TILE_BITS = 11  # A tile has 2^11 elements, as in transpose.cu.
_WARP_BITS = 5
_BANK_BYTES = 4
# Smaller matrices would leave a tile mostly empty, and a plain copy finds them in the cache.
_LEAST_TILED = 256
_LEAST_RANK = 3  # Lower ranks are padded to this one, so that they share its kernels.
_BYTES = np.dtype(np.uint8)


class Move(NamedTuple):
    """The `Move` of kernels/problem/movement.h. Offsets and strides count elements."""

    source: int  # The slot of a tensor, or -1 for a fill.
    target: int
    shape: Sequence[int]
    source_offset: int
    source_strides: Sequence[int]
    target_offset: int
    target_strides: Sequence[int]


def plan_moves(
    plan: Plan, tensors: Mapping[int, Buffer], moves: Iterable[Move], filler: int
) -> None:
    """Plans a launch for each move. `filler` holds the bits of the element that fills write."""
    pattern = None
    for move in moves:
        if 0 in move.shape:
            continue
        target = tensors[move.target].part(move.target_offset, move.shape)
        if move.source >= 0:
            source = tensors[move.source].part(move.source_offset, move.shape)
            unit, axes = _in_units(
                move.shape, (source, target), (move.source_strides, move.target_strides)
            )
        else:
            bits = np.dtype(f"u{target.dtype.itemsize}")
            elements = np.full(VECTOR_BYTES // bits.itemsize, filler, bits)
            source = pattern = pattern or plan.constant(elements)
            unit, axes = _in_units(move.shape, (target,), (move.target_strides,))
            axes = [Axis(extent, (0, stride)) for extent, (stride,) in axes]
        _copy(plan, source, target, unit, axes)


def _in_units(
    shape: Sequence[int], tensors: Sequence[Buffer], strides: Sequence[Sequence[int]]
) -> tuple[int, list[Axis]]:
    """Returns the bytes of the widest access that suits every tensor, and the axes in that unit."""
    size = tensors[0].dtype.itemsize
    outer = [
        Axis(extent, tuple(size * stride for stride in steps))
        for extent, *steps in zip(shape, *strides, strict=True)
    ]
    axes = merged([Axis(size, (1,) * len(tensors)), *reversed(outer)])
    if not axes or set(axes[0].strides) != {1}:
        return 1, axes
    unit = math.gcd(
        axes[0].extent,
        *(stride for axis in axes[1:] for stride in axis.strides),
        *(math.gcd(each.offset, VECTOR_BYTES) if each.slot_aligned else size for each in tensors),
    )
    return unit, merged(in_packs(axes, unit, [unit] * len(tensors)))


def _as(buffer: Buffer, dtype: np.dtype[Any]) -> Buffer:
    """The same bytes, as a type of any size."""
    return buffer.view(dtype).part(0, [buffer.nbytes // dtype.itemsize])


def _copy(plan: Plan, source: Buffer, target: Buffer, unit: int, axes: list[Axis]) -> None:
    read = next((axis for axis in axes[1:] if axis.strides[0] == 1), None)
    crosses = read is not None and axes[0].strides[0] > 1 and axes[0].strides[1] == 1
    if read and crosses and unit <= _BANK_BYTES and read.extent * axes[0].extent >= _LEAST_TILED:
        bits = np.dtype(f"u{unit}")
        _transpose(plan, _as(source, bits), _as(target, bits), read, axes)
        return
    space = axes_struct(axes, 2, index_type(axes), _LEAST_RANK)
    plan.launch(
        Kernel("movement/copy.cu", f"copy_units<{space.name}, {unit}>"),
        [ceil_div(count_of(axes), THREADS * LOADS)],
        [THREADS],
        space,
        _as(source, _BYTES),
        _as(target, _BYTES),
    )


def _transpose(plan: Plan, source: Buffer, target: Buffer, read: Axis, axes: list[Axis]) -> None:
    """Plans a tiled copy. The source is contiguous along `read`, and the target along axes[0]."""
    written, index = axes[0], index_type(axes)
    room = max(_WARP_BITS, _TILE_BITS - ceil_log2(read.extent))
    written_bits = min(ceil_log2(written.extent), room)
    read_bits = _TILE_BITS - written_bits

    def tiles_along(axis: Axis, bits: int, *place: int) -> Axis:
        steps = tuple(stride << bits for stride in (*axis.strides, *place))
        return Axis(ceil_div(axis.extent, 1 << bits), steps if axis.extent >> bits else (0,) * 4)

    def side(axis: Axis, bits: int, stride: int) -> Struct:
        fields = {"extent": index(axis.extent), "stride": index(stride), "bits": np.uint32(bits)}
        return Struct(f"Side<{cpp_type(index)}>", **fields)

    others = [Axis(axis.extent, (*axis.strides, 0, 0)) for axis in axes[1:] if axis is not read]
    tiles = [tiles_along(written, written_bits, 0, 1), tiles_along(read, read_bits, 1, 0), *others]
    space = axes_struct(tiles, 4, index, _LEAST_RANK)
    plan.launch(
        Kernel("movement/transpose.cu", f"transpose_tiles<{space.name}, {cpp_type(source.dtype)}>"),
        [count_of(tiles)],
        [THREADS],
        space,
        side(read, read_bits, read.strides[1]),
        side(written, written_bits, written.strides[0]),
        source,
        target,
        shared_bytes=_BANK_BYTES << _TILE_BITS,
    )
