"""Pooling in float64, one axis at a time.

Pooling the last axis first makes "the first maximum" of each step the first of the whole window.
"""

import dataclasses
import functools

import numpy as np

from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.operator import Operands
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.pool.problem import PoolAxis, pool_axes
from ortgrad.opset.resize import taps


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows along one axis. Each table has a row for a window and a column for a tap."""

    axis: int
    size: int
    cells: Array  # A tap in the padding repeats the nearest tap that is not.
    inside: Array  # Whether the tap reads X.
    counted: Array  # Whether it reads X or the padding. `ceil_mode` can reach beyond both.

    @classmethod
    def along(cls, axis: PoolAxis, size: int) -> "Windows":
        count, (begin, end) = axis.windows(size), axis.padding(size, axis.kernel)
        assert isinstance(count, int)
        starts = np.arange(count)[:, None] * axis.stride - begin
        cells = starts + np.arange(axis.kernel) * axis.dilation
        inside = (cells >= 0) & (cells < size)
        first = np.where(inside, cells, size).min(1, keepdims=True)
        last = np.where(inside, cells, 0).max(1, keepdims=True)
        return cls(axis.index, size, np.clip(cells, first, last), inside, cells < size + end)

    def weighted(self, weights: Array) -> taps.Taps:
        return taps.Taps(self.axis, self.size, self.cells, weights)

    def averaged(self, counts_padding: bool) -> taps.Taps:
        counted = self.counted if counts_padding else self.inside
        return self.weighted(self.inside / counted.sum(1, keepdims=True))


def forward(node: Operands[Array]) -> list[Array]:
    if node.attributes["kind"] == "average":
        return [taps.weighted_sums(_windows(node), node["X"])]
    return [functools.reduce(_largest, _windows(node), widen(node["X"]))]


def gradient(node: Operands[Array]) -> list[Array]:
    return [_gradient_of(node, widen(node["dY"]))]


def forward_error(node: Operands[Array]) -> list[Array]:
    if node.attributes["kind"] == "average":
        return [taps.weighted_sums_error(_windows(node), node["X"])]
    return [np.zeros(())]


def gradient_error(node: Operands[Array]) -> list[Array]:
    if node.attributes["kind"] == "average":
        return [taps.transposed_sums_error(_windows(node), node["dY"])]
    terms = int(_gradient_of(node, np.ones(node["dY"].shape)).max(initial=0))
    relative = roundoff_of_sums(node["dY"], terms, lambda dy: _gradient_of(node, widen(dy)))
    return [relative * _gradient_of(node, np.abs(widen(node["dY"])))]


def _windows(node: Operands[Array]) -> list[taps.Taps]:
    """Returns an average's taps along each axis, the last first. A maximum uses their cells."""
    shape, counts_padding = node["X"].shape, node.attributes["count_include_pad"]
    axes = reversed(pool_axes(node.attributes))
    return [Windows.along(axis, shape[axis.index]).averaged(counts_padding) for axis in axes]


def _candidates(x: Array, windows: taps.Taps) -> list[Array]:
    return [x.take(cells, windows.axis) for cells in windows.indices.T]


def _largest(x: Array, windows: taps.Taps) -> Array:
    return functools.reduce(np.maximum, _candidates(x, windows))


def _gradient_of(node: Operands[Array], dy: Array) -> Array:
    if node.attributes["kind"] == "average":
        return taps.transposed_sums(_windows(node), dy)
    x = widen(node["X"])
    places = np.arange(x.size).reshape(x.shape)
    for windows in _windows(node):
        winners = np.argmax(_candidates(x, windows), 0)[None]
        places = np.take_along_axis(np.stack(_candidates(places, windows)), winners, 0)[0]
        x = _largest(x, windows)
    return widen(np.bincount(places.ravel(), dy.ravel(), node["X"].size)).reshape(node["X"].shape)
