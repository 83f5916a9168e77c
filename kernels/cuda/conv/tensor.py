"""Data and filters of either layout as four strided axes, and the pass that packs them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortgrad.kernels.cuda.plan import (
    VECTOR_BYTES,
    Buffer,
    Kernel,
    Plan,
    Struct,
    ceil_div,
    cpp_type,
    divisor,
)
from ortgrad.opset.core.errors import require

# For a filter, OUTER is the output channel within its group, and CELL the tap.
OUTER, CELL, GROUP, CHANNEL = range(4)

_PACKING_THREADS = 256


def pack_size(dtype: np.dtype[Any]) -> int:
    return VECTOR_BYTES // dtype.itemsize


def spatial_sizes(buffer: Buffer, channels_last: bool) -> tuple[int, ...]:
    return buffer.shape[1:-1] if channels_last else buffer.shape[2:]


@dataclasses.dataclass(frozen=True)
class Tensor:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int], order: Sequence[int]) -> "Tensor":
        """`order` lists the axes as they lie in memory, from the slowest."""
        strides = [math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(4)]
        return cls(buffer, tuple(shape), tuple(strides))

    @classmethod
    def of_data(cls, buffer: Buffer, groups: int, channels_last: bool) -> "Tensor":
        cells = math.prod(spatial_sizes(buffer, channels_last))
        shape = buffer.shape[0], cells, groups, buffer.shape[-1 if channels_last else 1] // groups
        inner = (CELL, GROUP, CHANNEL) if channels_last else (GROUP, CHANNEL, CELL)
        return cls.dense(buffer, shape, (OUTER, *inner))

    @classmethod
    def of_filter(cls, buffer: Buffer, groups: int, channels_last: bool) -> "Tensor":
        taps = math.prod(spatial_sizes(buffer, channels_last))
        shape = buffer.shape[0] // groups, taps, groups, buffer.shape[-1 if channels_last else 1]
        inner = (CELL, CHANNEL) if channels_last else (CHANNEL, CELL)
        return cls.dense(buffer, shape, (GROUP, OUTER, *inner))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pixels(self) -> int:
        return self.shape[OUTER] * self.shape[CELL]

    def transposed(self) -> "Tensor":
        """A filter with its input and output channels exchanged."""
        order = CHANNEL, CELL, GROUP, OUTER
        shape, strides = (tuple(items[a] for a in order) for items in (self.shape, self.strides))
        return Tensor(self.buffer, shape, strides)

    def images(self, part: range) -> "Tensor":
        shape = len(part), *self.shape[1:]
        buffer = self.buffer.part(part.start * self.strides[OUTER], shape)
        return Tensor(buffer, shape, self.strides)

    def packs(self, axis: int) -> int:
        return ceil_div(self.shape[axis], pack_size(self.dtype))

    def pitch(self, axis: int) -> int:
        """The stride of a packed tensor, in packs."""
        return self.strides[axis] // pack_size(self.dtype)

    def has_whole_packs(self, axis: int) -> bool:
        """Whether 128-bit accesses can run along this axis."""
        whole = self.shape[axis] % pack_size(self.dtype) == 0
        return whole and self.strides[axis] == 1 and self.buffer.aligned

    def strides_struct(self) -> Struct:
        outer, cell, group, channel = map(np.int64, self.strides)
        return Struct("Strides", outer=outer, cell=cell, group=group, channel=channel)


def packed(
    plan: Plan, tensor: Tensor, dtype: np.dtype[Any], along: int, *, to_tf32: bool = False
) -> Tensor:
    """Returns the tensor as `dtype`, aligned, with GROUP or CHANNEL last and in whole packs.

    That axis is padded with zeros. OUTER and CELL come first, and keep their order. A tensor that
    already has this form is copied only if it must be rounded to TF32.
    """
    order, shape, strides = _packed_layout(tensor, dtype, along)
    if is_packed(tensor, dtype, along) and not to_tf32:
        return Tensor(tensor.buffer, tensor.shape, strides)
    copy = Tensor(plan.workspace([shape[axis] for axis in order], dtype), tensor.shape, strides)
    if tensor.size:
        _pack(plan, tensor, copy, order, to_tf32)
    return copy


def is_packed(tensor: Tensor, dtype: np.dtype[Any], along: int) -> bool:
    order, _, strides = _packed_layout(tensor, dtype, along)
    in_order = all(tensor.strides[a] == strides[a] for a in order if tensor.shape[a] > 1)
    return in_order and tensor.dtype == dtype and tensor.has_whole_packs(along)


def _packed_layout(
    tensor: Tensor, dtype: np.dtype[Any], along: int
) -> tuple[list[int], list[int], tuple[int, ...]]:
    """The order of the axes, the padded shape, and the strides."""
    leading = sorted((OUTER, CELL), key=lambda axis: -tensor.strides[axis])
    order = [*leading, GROUP + CHANNEL - along, along]
    shape = list(tensor.shape)
    shape[along] += -shape[along] % pack_size(dtype)
    return order, shape, Tensor.dense(tensor.buffer, shape, order).strides


def _pack(plan: Plan, tensor: Tensor, copy: Tensor, order: Sequence[int], to_tf32: bool) -> None:
    source, target = tensor.buffer, copy.buffer
    if source.dtype == target.dtype:
        bits = np.dtype(f"u{source.dtype.itemsize}")
        source, target = source.view(bits), target.view(bits)
    _, second, third, last = (tensor.shape[axis] for axis in order)
    strides = [tensor.strides[axis] for axis in order]
    rows, columns = tensor.pixels, third * copy.packs(order[3])
    fits = max(rows, columns * pack_size(copy.dtype)) < 2**31
    require(fits, f"a tensor of shape {list(tensor.buffer.shape)} is too large for the GPU")
    across_bits = min(3, (columns - 1).bit_length())
    column_tiles = ceil_div(columns, 1 << across_bits)
    packing = Struct(
        "Packing",
        strides=np.array(strides, np.int64),
        second_axis=divisor(second),
        last_axis_packs=divisor(copy.packs(order[3])),
        column_tiles=divisor(column_tiles),
        rows=np.uint32(rows),
        columns=np.uint32(columns),
        last_axis=np.uint32(last),
        across_bits=np.uint32(across_bits),
        transposes=np.bool_(strides[1] < strides[3]),
        to_tf32=np.bool_(to_tf32),
    )
    plan.launch(
        Kernel(
            "conv/packing.cu", f"pack_tensor<{cpp_type(source.dtype)}, {cpp_type(target.dtype)}>"
        ),
        [ceil_div(rows, _PACKING_THREADS >> across_bits) * column_tiles],
        [_PACKING_THREADS],
        source,
        target,
        packing,
        shared_bytes=_PACKING_THREADS * VECTOR_BYTES,
    )
