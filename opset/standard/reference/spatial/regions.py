"""RoiAlign and MaxRoiPool, one box at a time. onnx.reference loops over the elements.

Both read each bin of a box through taps along each axis. Which taps they read jumps as the box
moves, so a box that lies at such a jump has several readings, and each of them is right.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ortgrad.opset.core.errors import decline_if, require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.standard.bounds import Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.spatial import interpolation
from ortgrad.opset.standard.reference.spatial.interpolation import LARGEST_DOUBT, LINEAR


@dataclasses.dataclass(frozen=True)
class _Bins:
    """The taps along one axis of a box. Each table has a row for a bin, and a column for a tap."""

    cells: Array
    weights: Array  # None is negative.
    slack: Array  # How far each weight may be off.
    read: Array  # False for a tap that is read only if its place is off.

    def widest(self) -> "_Bins":
        return dataclasses.replace(self, weights=self.weights + self.slack)


# Takes an axis, a box's ends on it, and their error. Yields each reading, the reference's first.
_Reader = Callable[[Call, int, Array, float], Iterator[_Bins]]


@dataclasses.dataclass(frozen=True)
class _Pooling:
    call: Call
    pictures: Array  # For each box, the example that it lies in.
    outs: tuple[int, int]
    reader: _Reader
    averages: bool

    def values(self) -> Array:
        x = self.call.x
        y = np.zeros((len(self.pictures), x.shape[1], *self.outs))
        for box, picture in enumerate(self.pictures):
            y[box] = self._pooled(x[picture], *map(next, self._readings(box, 0.0)))
        return y

    def outcome(self, errors: Errors, observed: Array | None) -> Outcome:
        x, shape = self.call.x, (len(self.pictures), self.call.x.shape[1], *self.outs)
        sizes, y, error = np.abs(x), np.zeros(shape), np.zeros(shape)
        most = sizes + errors[0] if 0 in errors else sizes
        moves = np.broadcast_to(errors.get(1, 0.0), self.call.input(1).shape)
        for box, picture in enumerate(self.pictures):
            choices = [
                Outcome(
                    self._pooled(x[picture], *bins),
                    self._error(sizes[picture], most[picture], *bins),
                )
                for bins in itertools.product(*self._readings(box, moves[box, -4:].max()))
            ]
            seen = None if observed is None or observed.shape != shape else observed[box]
            found = interpolation.either(choices, seen)
            y[box], error[box] = found.value, found.error
        return Outcome(y, error)

    def _readings(self, box: int, error: float) -> list[Iterator[_Bins]]:
        """Returns the readings of the height and of the width. A box ends in x1, y1, x2, y2."""
        scale = self.call.attributes["spatial_scale"]
        corners = self.call.input(1)[box, -4:] * scale
        decline_if(error * scale > LARGEST_DOUBT, "its boxes are too uncertain")
        return [
            self.reader(self.call, axis, corners[1 - axis :: 2], error * scale) for axis in (0, 1)
        ]

    def _pooled(self, x: Array, rows: _Bins, columns: _Bins) -> Array:
        if not self.averages:
            read = np.logical_and.outer(rows.read, columns.read)
            return np.asarray(_terms(x, rows, columns).max((2, 4), where=read, initial=-np.inf))
        (down, left), (across, right) = _matrix(rows), _matrix(columns)
        return np.asarray(left @ x[:, down, across] @ right.T)

    def _error(self, sizes: Array, most: Array, rows: _Bins, columns: _Bins) -> Array:
        # A term's two weights, its product and the mean round once each, and so does each sum.
        # Whole cells have no slack, and are not multiplied.
        terms = (rows.cells.shape[1] * columns.cells.shape[1]) if self.averages else 0
        grown = 1 + (terms + 4) * UNIT_ROUNDOFF * (rows.slack.any() or columns.slack.any())
        widest = rows.widest(), columns.widest()
        if self.averages:
            return self._pooled(most, *widest) * grown - self._pooled(sizes, rows, columns)
        return np.asarray(
            (_terms(most, *widest) * grown - _terms(sizes, rows, columns)).max((2, 4))
        )


def _terms(x: Array, rows: _Bins, columns: _Bins) -> Array:
    weights = np.multiply.outer(rows.weights, columns.weights)
    return np.where(weights == 0, 0, x[:, rows.cells[:, :, None, None], columns.cells] * weights)


def _matrix(bins: _Bins) -> tuple[slice, Array]:
    """Returns the cells that a box reads along an axis, and each bin's weights for them."""
    first, last = bins.cells.min(), bins.cells.max()
    matrix = np.zeros((len(bins.cells), last + 1 - first))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], bins.cells - first), bins.weights)
    return slice(first, last + 1), matrix


def _aligned(call: Call, axis: int, ends: Array, error: float) -> Iterator[_Bins]:
    """Reads RoiAlign's bins. The number of samples can be at a tie, and so can which lie outside.

    In max mode, ORT and onnx.reference take the largest weighted corner of any sample.
    """
    size, out = call.x.shape[2 + axis], _aligned_shape(call)[axis]
    start, length = ends[0], ends[1] - ends[0]
    if call.attributes.get("coordinate_transformation_mode") == "half_pixel":
        start -= 0.5
    else:
        length = max(length, 1)
    # A place is the start plus two shares of the length, so its roundings are those of two places.
    doubt = 2 * interpolation.place_error(np.abs(ends).max(), np.abs(ends).max() + 1) + error
    ratio = call.attributes["sampling_ratio"]
    counts = (ratio or max(math.ceil((length + by) / out), 0) for by in (0, -2 * doubt, 2 * doubt))
    for count in dict.fromkeys(counts):
        shares = np.arange(out)[:, None] + (np.arange(count or 1) + 0.5) / (count or 1)
        at = (start + shares * length / out)[..., None]
        masks = [(at >= -1 - by) & (at <= size + by) & (count > 0) for by in (0, -doubt, doubt)]
        at = np.clip(at, 0, size - 1)
        cells = np.rint(at) + np.arange(-1, 2)
        for inside in masks if (masks[1] != masks[2]).any() else masks[:1]:
            share = inside / ((count or 1) if call.attributes["mode"] == "avg" else 1)
            yield _Bins(
                np.clip(cells, 0, size - 1).astype(np.int64).reshape(out, -1),
                (LINEAR(cells - at) * share).reshape(out, -1),
                (LINEAR.error(cells - at, doubt) * share).reshape(out, -1),
                ((cells > at - 1) & (cells <= at + 1)).reshape(out, -1),
            )


def _whole_cells(call: Call, axis: int, ends: Array, error: float) -> Iterator[_Bins]:
    """Reads MaxRoiPool's bins. An end can be at a tie, and so can an edge between bins.

    The first reading finds those edges in float32, as runtimes do.
    """
    size, out = call.x.shape[2 + axis], call.attributes["pooled_shape"][axis]
    doubt = error + UNIT_ROUNDOFF * np.abs(ends)
    moved = np.stack([ends, ends - doubt, ends + doubt], 1)
    firsts, lasts = (dict.fromkeys(row) for row in np.trunc(moved + np.copysign(0.5, moved)))
    for first, last in itertools.product(firsts, lasts):
        length, steps = max(last - first + 1, 1), np.arange(out + 1)
        rounded = steps.astype(np.float32) * (np.float32(length) / np.float32(out))
        tables = (
            np.clip(np.stack([np.floor(edges[:-1]), np.ceil(edges[1:])]) + first, 0, size).astype(
                int
            )
            for edges in (rounded, steps * length / out)
        )
        for starts, stops in {table.tobytes(): table[..., None] for table in tables}.values():
            taps = starts + np.arange(max((stops - starts).max(), 1))
            cells = np.clip(np.minimum(taps, stops - 1), 0, size - 1)
            weights = np.broadcast_to(stops > starts, cells.shape).astype(np.float64)
            yield _Bins(cells, weights, np.zeros(cells.shape), np.ones(cells.shape, bool))


def _aligned_shape(call: Call) -> tuple[int, int]:
    return call.attributes["output_height"], call.attributes["output_width"]


def _roi_align(call: Call) -> _Pooling:
    averages = call.attributes["mode"] == "avg"
    return _Pooling(_checked(call), call.input(2), _aligned_shape(call), _aligned, averages)


def _max_roi_pool(call: Call) -> _Pooling:
    pictures, (height, width) = call.input(1)[:, 0], call.attributes["pooled_shape"]
    return _Pooling(_checked(call), pictures.astype(np.int64), (height, width), _whole_cells, False)


def _checked(call: Call) -> Call:
    require(bool(np.isfinite(call.input(1)).all()), "a box is not finite")
    return call


def roi_align(call: Call) -> list[Array]:
    return [_roi_align(call).values()]


def roi_align_outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    return [_roi_align(node.call).outcome(errors, observed.get(0))]


def max_roi_pool(call: Call) -> list[Array]:
    return [_max_roi_pool(call).values()]


def max_roi_pool_outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    return [_max_roi_pool(node.call).outcome(errors, observed.get(0))]
