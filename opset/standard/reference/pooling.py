"""AveragePool, LpPool and MaxPool, over any number of axes.

onnx.reference loops over the elements, drops NaN, counts cells beyond the padding under
`ceil_mode`, and gives wrong indices at stride 1.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ortgrad.opset.conv.problem import SAME_MODES
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.pool.problem import PoolAxis
from ortgrad.opset.pool.reference import Windows
from ortgrad.opset.resize.taps import weighted_sums
from ortgrad.opset.standard.call import Call


def _windows(call: Call) -> list[Windows]:
    kernel, auto_pad = call.attributes["kernel_shape"], call.attributes["auto_pad"]
    rank, ceil_mode = len(kernel), bool(call.attributes.get("ceil_mode"))
    strides, dilations = call.listed("strides", rank, 1), call.listed("dilations", rank, 1)
    pads = call.listed("pads", 2 * rank, 0) if auto_pad in ("", "NOTSET") else [0] * 2 * rank
    found = []
    for i, (size, taps) in enumerate(zip(call.x.shape[2:], kernel, strict=True)):
        ends = pads[i], pads[rank + i]
        axis = PoolAxis(strides[i], dilations[i], ends, auto_pad, 2 + i, taps, ceil_mode)
        if auto_pad in SAME_MODES:
            # One spare cell still leaves the first window at the start, however half of it rounds.
            spare = (size - 1) % axis.stride + 1 - axis.reach(taps)
            require(spare <= 1, "ONNX does not say where windows lie if SAME padding is negative")
        found.append(Windows.along(axis, size))
        require(bool(found[-1].inside.any(1).all()), "a window covers nothing but padding")
    return found


def average(call: Call) -> list[Array]:
    counts_padding = bool(call.attributes.get("count_include_pad"))
    return [weighted_sums([each.averaged(counts_padding) for each in _windows(call)], call.x)]


def norm(call: Call) -> list[Array]:
    axes, p = [windows.weighted(windows.inside) for windows in _windows(call)], call.attributes["p"]
    return [weighted_sums(axes, np.abs(call.x) ** p) ** (1 / p)]


def global_norm(call: Call) -> list[Array]:
    axes, p = tuple(range(2, call.x.ndim)), call.attributes["p"]
    return [(np.abs(call.x) ** p).sum(axes, keepdims=True) ** (1 / p)]


def largest(call: Call) -> list[Array]:
    y, axes = call.x, _windows(call)
    for windows in axes:
        y = functools.reduce(np.maximum, (y.take(cells, windows.axis) for cells in windows.cells.T))
    return [y] if call.outputs == 1 else [y, _indices(call, axes, y.shape)]


def _indices(call: Call, axes: list[Windows], shape: tuple[int, ...]) -> Array:
    """Returns the place in all of X of each window's first maximum.

    `storage_order` changes only how the spatial axes are numbered. ONNX is silent on NaN, so a
    NaN is passed over, as in ORT.
    """
    best, places = np.full(shape, np.nan), np.zeros(shape, np.int64)
    for cells, numbers in _taps(call, axes):
        candidates = call.x[cells]
        wins = (candidates > best) | np.isnan(best)
        best, places = np.where(wins, candidates, best), np.where(wins, numbers, places)
    return places


def may_be_largest(call: Call, indices: Array, error: Array) -> Array:
    """Returns whether each index names a cell of its window that may be the largest."""
    least, most = call.x - error, call.x + error
    rival, own = np.full(indices.shape, -np.inf), np.full(indices.shape, np.nan)
    for cells, numbers in _taps(call, _windows(call)):
        rival, own = np.fmax(rival, least[cells]), np.where(numbers == indices, most[cells], own)
    return np.asarray(own >= rival)


def _taps(call: Call, axes: list[Windows]) -> Iterator[tuple[tuple[Any, ...], Array]]:
    """Yields for each tap an index of its cell in every window, and those cells' numbers."""
    shape, cell_count = call.x.shape, math.prod(call.x.shape[2:])
    order: Literal["C", "F"] = "F" if call.attributes["storage_order"] else "C"
    numbers = np.arange(cell_count).reshape(shape[2:], order=order)
    planes = np.arange(math.prod(shape[:2])).reshape(*shape[:2], *[1] * len(axes))
    for tap in itertools.product(*(windows.cells.T for windows in axes)):
        cells = np.ix_(*tap)
        yield (..., *cells), numbers[cells] + planes * cell_count
