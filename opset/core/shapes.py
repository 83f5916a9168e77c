"""What is known of a tensor before it exists, and checks that pass on whatever is unknown."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.sizes import Integer, Size, broadcast_pair

# A size is a number, a formula from shape analysis, a name in a file, or unknown.
Dim = int | Size | str | None
Shape = tuple[Dim, ...]

# Longer tensors are data, not lists of sizes or scales.
LONGEST_LIST = 64


@dataclasses.dataclass(frozen=True)
class ValueInfo:
    """What is known of a tensor: its type, its shape and, if it is short, its elements.

    `values` holds those in order. Each is a number, a `Size`, or None if it is unknown.
    """

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    values: tuple[Any, ...] | None = None

    @classmethod
    def of_array(cls, array: Array) -> "ValueInfo":
        is_list = array.ndim == 1 and array.size <= LONGEST_LIST
        values = tuple(array.tolist()) if is_list else None
        try:
            return cls(ir.DataType.from_numpy(array.dtype), array.shape, values)
        except TypeError as error:
            raise InputError(f"ONNX has no type for {array.dtype}") from error

    @classmethod
    def of_value(cls, value: ir.Value) -> "ValueInfo":
        return cls(value.dtype, shape_of(value))

    def as_array(self) -> Array | None:
        """Returns the elements, if they are followed. Unless all are numbers, they are objects."""
        if self.values is None or self.dtype is None:
            return None
        dynamic = any(each is None or isinstance(each, Size) for each in self.values)
        shape: Any = self.shape
        return np.array(self.values, object if dynamic else self.dtype.numpy()).reshape(shape)

    def as_list(self, name: str) -> tuple[Any, ...] | None:
        """Returns the items of a 1-D input, with None for an unknown item or an unknown length."""
        if self.shape is not None:
            flat = len(self.shape) == 1
            require(flat, f"{name} must be one-dimensional, but has shape {show(self.shape)}")
        if self.values is not None:
            return self.values
        if self.shape is not None and isinstance(length := self.shape[0], int):
            require(length <= LONGEST_LIST, f"{name} has {length} values")
            return (None,) * length
        return None

    def as_shape(self, name: str) -> Shape | None:
        sizes = self.as_list(name)
        if sizes is not None:
            negative = any(isinstance(size, int) and size < 0 for size in sizes)
            require(not negative, f"{name} {show(sizes)} has a negative size")
        return sizes


def shape_of(value: ir.Value) -> Shape | None:
    if value.shape is None:
        return None
    # Some exporters write -1 for a dynamic size.
    return tuple(
        (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape
    )


def declarable(shape: Iterable[Dim]) -> list[int | str | None]:
    """Returns a shape in the terms of a file, which has no formulas."""
    return [None if isinstance(size, Size) else size for size in shape]


def show(shape: Sequence[Any]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


def agree(first: Dim, second: Dim) -> bool:
    return not (isinstance(first, int) and isinstance(second, int)) or first == second


def firmer(first: Dim, second: Dim) -> Dim:
    """Returns the better-known of two descriptions of one size."""
    return second if first is None or isinstance(second, int) else first


def broadcast(shapes: Iterable[Shape | None]) -> Shape | None:
    """Returns the shape that all broadcast to, or None if a rank is unknown or they cannot fit."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if shape and shape != result:
            pairs = list(itertools.zip_longest(result[::-1], shape[::-1], fillvalue=1))[::-1]
            if not all(1 in pair or agree(*pair) for pair in pairs):
                return None
            result = tuple(itertools.starmap(_broadcast_size, pairs))
    return result


def _broadcast_size(first: Dim, second: Dim) -> Dim:
    if first == second or 1 in (first, second):
        return second if first == 1 else first
    if isinstance(first, Size) and isinstance(second, Size):
        return broadcast_pair(first, second)
    return next((size for size in (first, second) if isinstance(size, int)), None)


def element_count(shape: Iterable[Dim]) -> Integer | None:
    count: Integer = 1
    for size in shape:
        if not isinstance(size, Integer):
            return None
        count = count * size
    return count


def is_short(shape: Shape | None) -> bool:
    """Whether a tensor is so small that its elements are followed, as a list of sizes is."""
    count = 1
    for size in shape or ():
        if not isinstance(size, int):
            return False
        count *= size
    return shape is not None and count <= LONGEST_LIST


def is_single(shape: Shape | None) -> bool:
    return shape is not None and all(size == 1 for size in shape)


def to_last(rank: int) -> list[int]:
    """Returns the order of axes that transposes channels-first data to channels-last."""
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    """Returns the inverse of `to_last`, which also tells where each axis has gone."""
    return [0, rank - 1, *range(1, rank - 1)]


def moves_nothing(shape: Shape, order: Iterable[int]) -> bool:
    """Whether a Transpose leaves every element where it is in memory."""
    moved = [axis for axis in order if shape[axis] != 1]
    return moved == sorted(moved)


def expect_shape(name: str, given: ValueInfo | None, wanted: Shape | None) -> None:
    if given is None or given.shape is None or wanted is None:
        return
    same = len(given.shape) == len(wanted) and all(map(agree, given.shape, wanted))
    require(same, f"{name} must have shape {show(wanted)}, not {show(given.shape)}")
