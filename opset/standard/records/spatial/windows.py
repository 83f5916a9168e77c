"""Sliding windows as tables of cells, for any rank and for sizes that only the run knows."""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.resize.taps import along, resized_shape
from ortgrad.opset.standard.call import Node


def counting(op: Builder, length: ir.Value, following: int = 0) -> ir.Value:
    """Returns 0, 1, 2 and so on, with some axes of size 1 after it. `length` is a list of one."""
    return along(op, op("Range", 0, op("Squeeze", length, [0]), 1), 0, following + 1)


def listed(node: Node, name: str, count: int, default: int) -> list[int]:
    return list(node[name] or [default] * count)


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows along one axis. Each value is a list of one integer."""

    size: ir.Value
    taps: ir.Value
    count: ir.Value
    stride: int
    dilation: int
    padding: ir.Value | int  # Before the first cell.

    def cells(self, op: Builder) -> ir.Value:
        """Returns a row for each tap and a column for each window. Padding is cell `size`."""
        starts = counting(op, self.count) * self.stride - self.padding
        cells = counting(op, self.taps, following=1) * self.dilation + starts
        return op("Where", op("Less", cells, 0), self.size, op("Min", cells, self.size))


def unfold(op: Builder, x: ir.Value, axes: Sequence[Windows]) -> ir.Value:
    """Turns `[N, C, sizes...]` into `[N, C, taps..., windows...]`."""
    rank = len(axes)
    x = op("Pad", x, [0] * (rank + 4) + [1] * rank)
    for index, windows in enumerate(axes):
        x = op("Gather", x, windows.cells(op), axis=2 + 2 * index)
    return op.transpose(x, [0, 1, *range(2, 2 * rank + 2, 2), *range(3, 2 * rank + 2, 2)])


def fold(op: Builder, patches: ir.Value, axes: Sequence[Windows]) -> ir.Value:
    """Adds each element to the cell that `unfold` would take it from."""
    rank = len(axes)
    pairs = (at for index in range(2, rank + 2) for at in (index, index + rank))
    x = op.transpose(patches, [0, 1, *pairs])
    shape = op.concat(op("Shape", patches, end=2), *(each.taps * each.count for each in axes))
    x = op("Reshape", x, shape, allowzero=1)
    for axis, windows in enumerate(axes, 2):
        cells = along(op, op("Reshape", windows.cells(op), [-1]), axis, rank + 2)
        zeros = op("Expand", 0.0, resized_shape(op, x, axis, windows.size + 1))
        x = op("ScatterElements", zeros, op.expand_like(cells, x), x, axis=axis, reduction="add")
    return op("Slice", x, [0] * rank, [-1] * rank, list(range(2, rank + 2)))


class Product:
    """The grouped matrix product of a convolution, between a filter and unfolded patches."""

    def __init__(self, op: Builder, w: ir.Value, groups: int) -> None:
        self._op, self._w, self._groups = op, w, groups
        self._outputs = op.shape(w, [0]) / groups
        self._terms = op("ReduceProd", op("Shape", w, start=1))
        self._filters = op("Reshape", w, op.concat([groups], self._outputs, self._terms))

    def apply(self, patches: ir.Value, like: ir.Value) -> ir.Value:
        y = self._op("MatMul", self._filters, self._matrices(patches, self._terms, like))
        return self._op.reshape_like(y, like)

    def patch_gradient(self, dy: ir.Value) -> ir.Value:
        """Returns `[N, C, taps..., windows...]`."""
        op, filters = self._op, self._op("Transpose", self._filters, perm=[0, 2, 1])
        channels, taps = op.shape(self._w, [1]) * self._groups, op("Shape", self._w, start=2)
        shape = op.concat(op.shape(dy, [0]), channels, taps, op("Shape", dy, start=2))
        products = op("MatMul", filters, self._matrices(dy, self._outputs, dy))
        return op("Reshape", products, shape, allowzero=1)

    def filter_gradient(self, dy: ir.Value, patches: ir.Value) -> ir.Value:
        op = self._op
        columns = op("Transpose", self._matrices(patches, self._terms, dy), perm=[0, 1, 3, 2])
        products = op("MatMul", self._matrices(dy, self._outputs, dy), columns)
        return op.reshape_like(op.sum(products, [0]), self._w)

    def _matrices(self, value: ir.Value, rows: ir.Value, result: ir.Value) -> ir.Value:
        """Returns a matrix for each example and group, with a column for each place of `result`."""
        op = self._op
        columns = op("ReduceProd", op("Shape", result, start=2))
        shape = op.concat(op.shape(result, [0]), [self._groups], rows, columns)
        return op("Reshape", value, shape, allowzero=1)
