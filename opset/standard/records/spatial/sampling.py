"""The gradients of reading a picture between its cells.

A picture is held as a table with a row of channels for each cell. The corners around a place are
handled one after another, so no tensor is larger than the result.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.shapes import to_first, to_last

Number = ir.Value | float
# Takes whole positions on an axis, which may lie outside it, and its size. Returns the positions
# that they read, and whether they count if not all do.
Padding = Callable[[Builder, ir.Value, Number], tuple[ir.Value, ir.Value | None]]


def zeros(op: Builder, cell: ir.Value, size: Number) -> tuple[ir.Value, ir.Value | None]:
    return cell, op("And", op("GreaterOrEqual", cell, 0.0), op("Less", cell, size))


def border(op: Builder, cell: ir.Value, size: Number) -> tuple[ir.Value, ir.Value | None]:
    return cell, None


def clamped(op: Builder, cell: ir.Value, size: Number) -> ir.Value:
    """Returns the nearest cell of an axis as an integer. A NaN becomes the first cell."""
    inside = op("Where", op("Greater", cell, 0.0), op("Min", cell, size - 1.0), 0.0)
    return op.cast(inside, ir.DataType.INT64)


@dataclasses.dataclass(frozen=True)
class Tap:
    """One of the cells that each place reads along an axis."""

    cell: ir.Value
    weight: Number
    slope: Number  # The derivative of the weight by the place.


def nearest_taps(op: Builder, at: ir.Value) -> list[Tap]:
    return [Tap(op("Round", at), 1.0, 0.0)]


def linear_taps(op: Builder, at: ir.Value) -> list[Tap]:
    """At a whole place, the slope is that towards the next cell, as in PyTorch."""
    below = op("Floor", at)
    beyond = at - below
    return [Tap(below, 1.0 - beyond, -1.0), Tap(below + 1.0, beyond, 1.0)]


def cubic_taps(op: Builder, at: ir.Value, a: float) -> list[Tap]:
    """Returns the taps of Keys' cubic with slope `a`, which is symmetric about the place."""
    below = op("Floor", at)
    beyond = at - below
    taps = []
    for near, far, sign, d in ((0.0, -1.0, 1.0, beyond), (1.0, 2.0, -1.0, 1.0 - beyond)):
        rest = 1.0 - d
        weight, slope = (d * (a + 2) - (a + 3)) * d * d + 1.0, (d * (3 * a + 6) - (2 * a + 6)) * d
        taps.append(Tap(below + near, weight, slope * sign))
        taps.append(Tap(below + far, d * rest * rest * a, rest * (1.0 - d * 3.0) * (a * sign)))
    return taps


class Table:
    """Pictures `[N, C, ...]` as a row of channels for each cell."""

    def __init__(self, op: Builder, x: ir.Value, rank: int) -> None:
        self._op, self._x, self._rank = op, x, rank
        self._cells = op.transpose(x, to_last(rank))
        self.rows = op("Flatten", self._cells, axis=-1)

    def row_numbers(self, pictures: ir.Value, cells: Sequence[ir.Value]) -> ir.Value:
        for axis, cell in enumerate(cells, 2):
            pictures = pictures * self._op.shape(self._x, [axis]) + cell
        return pictures

    def zeros(self) -> ir.Value:
        return self._op.expand_like(0.0, self.rows)

    def as_pictures(self, rows: ir.Value) -> ir.Value:
        shape = self._op.shape(self._x, to_last(self._rank))
        cells = self._op("Reshape", rows, shape, allowzero=1)
        return self._op.transpose(cells, to_first(self._rank))


class Samples:
    """Reads pictures at places `[N, ...]`, given as the taps along each spatial axis.

    Results and their gradients have the shape of the places, and then the channels. `pictures`
    numbers the pictures, and broadcasts to the places.
    """

    def __init__(
        self,
        op: Builder,
        x: ir.Value,
        pictures: ir.Value,
        axes: Sequence[Sequence[Tap]],
        padding: Padding,
    ) -> None:
        self._op, self._table = op, Table(op, x, len(axes) + 2)
        padded = [
            [self._padded(tap, op.count(x, [axis]), padding) for tap in taps]
            for axis, taps in enumerate(axes, 2)
        ]
        self._corners = [
            (self._table.row_numbers(pictures, [tap.cell for tap in taps]), taps)
            for taps in itertools.product(*padded)
        ]

    def values(self) -> ir.Value:
        return functools.reduce(
            operator.add, (self._weighted(cells, taps) for cells, taps in self._read())
        )

    def picture_gradient(self, dy: ir.Value) -> ir.Value:
        op, total = self._op, self._table.zeros()
        for rows, taps in self._corners:
            terms = op("Flatten", self._weighted(dy, taps), axis=-1)
            targets = op.expand_like(op("Reshape", rows, [-1, 1]), terms)
            total = op("ScatterElements", total, targets, terms, reduction="add")
        return self._table.as_pictures(total)

    def place_gradients(self, dy: ir.Value) -> list[ir.Value]:
        """Returns the gradient of the places along each axis."""
        terms = []
        for cells, taps in self._read():
            along = self._op.sum(cells * dy, [-1], keepdims=0)
            factors = (
                [each.slope if each is tap else each.weight for each in taps] for tap in taps
            )
            terms.append([functools.reduce(operator.mul, each, along) for each in factors])
        return [functools.reduce(operator.add, each) for each in zip(*terms, strict=True)]

    def _read(self) -> Iterator[tuple[ir.Value, Sequence[Tap]]]:
        return ((self._op("Gather", self._table.rows, rows), taps) for rows, taps in self._corners)

    def _weighted(self, channels: ir.Value, taps: Sequence[Tap]) -> ir.Value:
        weight = functools.reduce(operator.mul, (tap.weight for tap in taps))
        return channels * self._op("Unsqueeze", weight, [-1])

    def _padded(self, tap: Tap, size: Number, padding: Padding) -> Tap:
        op = self._op
        source, counts = padding(op, tap.cell, size)
        weight, slope = (
            op("Where", counts, n, 0.0) if counts else n for n in (tap.weight, tap.slope)
        )
        return Tap(clamped(op, source, size), weight, slope)
