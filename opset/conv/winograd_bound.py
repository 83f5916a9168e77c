"""Bounds the error that math="fast" allows for Winograd's algorithm, which mixes a tile's cells.

Tiles may lie anywhere, so a result is charged with every cell that could share a tile with it.
That charge is capped, because the kernels sum directly where those dwarf the cells that it reads.
Data here is [group, batch, *spatial, channel], as in the reference.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ortgrad.opset.conv.problem import ConvProblem
from ortgrad.opset.core.numerics import DEVIATIONS, Array

# kernels/cpu/ukernels/winograd/table.cc and kernels/cpu/conv/winograd/ keep to the limits below.
_TAPS_BY_STRIDE = {1: (1, 3, 5, 7), 2: (3, 4)}
_LEAST_CHANNELS = 8
_MOST_RESULTS = 7  # Along an axis of a tile, for each phase of the stride.
_LARGEST_TRANSFORMED = 2.0**48
_MOST_SPREAD = 32  # A tile's largest cell, over the largest in any of its windows.
_MOST_NOISE = 4  # The energy in a weight gradient's tiles, over that of a tap's own products.
_TRANSFORM_ROUNDINGS, _RUN_STEPS = 10, 64

# The promised root mean square of the error, relative to ‖w‖ · rms(x), is 1e-5. It is up to three
# times that in a tile's corner.
_TILE_ROUNDOFF = 1e-5 * 3 * DEVIATIONS

# Maps sizes at the source's places to their largest near each result. Its flag asks for all the
# cells that could share a tile with the result, and not only those of its window.
Peaks = Callable[[Array, bool], Array]


def may_be_tiled(problem: ConvProblem, kernel: Sequence[int], channels: Sequence[int]) -> bool:
    """Whether the kernels may choose Winograd. `channels` counts a group's inputs and outputs."""
    suits = (
        taps in _TAPS_BY_STRIDE.get(axis.stride, ()) and (taps == 1 or axis.dilation == 1)
        for axis, taps in zip(problem.axes, kernel, strict=True)
    )
    return all(suits) and max(kernel) > 1 and min(channels) >= _LEAST_CHANNELS


def correlation_error(source: Array, w: Array, peaks: Peaks) -> Array:
    """Bounds a forward pass or a data gradient. `w` is [group, source, *taps, result]."""
    sizes = _sizes_of(source)
    norms = np.sqrt(np.square(_sizes_of(w)).sum(tuple(range(2, w.ndim - 1))))
    alike = _alike_share(norms.shape[1])

    def mixed(cells: Array, weights: Array) -> Array:
        return (rows(cells) @ weights).reshape(*cells.shape[:-1], weights.shape[-1])

    by_pixel = np.sqrt(mixed(np.square(sizes), np.square(norms))) + alike * mixed(sizes, norms)
    whole_filter = np.linalg.norm(norms, axis=1, keepdims=True) + alike * norms.sum(
        1, keepdims=True
    )
    cap = mixed(_MOST_SPREAD * peaks(sizes.max(-1, keepdims=True), False), whole_filter)
    error: Array = _TILE_ROUNDOFF * np.minimum(peaks(by_pixel, True), cap)
    return error


def gradient_error(
    dy: Array, x: Array, peaks: Peaks, sum_by_tap: Callable[[Array, Array], Array]
) -> Array:
    """Bounds each element of dW, as [group, output, *taps, input].

    `sum_by_tap(dy, x)` is the weight gradient of such arrays, with any numbers of channels.
    """
    dy, x = _sizes_of(dy), _sizes_of(x)
    left, right = rows(dy).swapaxes(1, 2), rows(peaks(x, True))
    # The sum runs over tiles, which may be few whatever the number of pixels.
    alike = _alike_share(math.ceil(right.shape[1] / _MOST_RESULTS ** (x.ndim - 3)))
    total = np.sqrt(np.square(left) @ np.square(right)) + alike * (left @ right)

    dy_peaks, x_peaks = dy.max(-1, keepdims=True), x.max(-1, keepdims=True)
    noise = _MOST_NOISE * sum_by_tap(np.square(dy_peaks), np.square(x_peaks))
    # Errors that are alike add up to at most √n times the root of their squares.
    cap = np.sqrt(noise) * (1 + alike * math.sqrt(np.count_nonzero(dy_peaks)))
    error: Array = _TILE_ROUNDOFF * np.minimum(
        np.expand_dims(total, tuple(range(2, cap.ndim - 1))), cap
    )
    return error


def peaks_of_x(problem: ConvProblem, kernel: Sequence[int], y_sizes: Sequence[int]) -> Peaks:
    """Returns the function that gives, for each place of Y, the largest size around it in X."""

    def peaks(x: Array, whole_tile: bool) -> Array:
        for at, (axis, taps, size) in enumerate(zip(problem.axes, kernel, y_sizes, strict=True), 2):
            first = np.arange(size) * axis.stride - axis.padding(x.shape[at], taps)[0]
            margin = whole_tile * _margin(taps) * axis.stride
            x = _largest_between(x, at, first - margin, first + taps - 1 + margin)
        return x

    return peaks


def peaks_of_dy(problem: ConvProblem, kernel: Sequence[int], x_sizes: Sequence[int]) -> Peaks:
    """Returns the same function for the places of dX, and sizes in dY."""

    def peaks(dy: Array, whole_tile: bool) -> Array:
        for at, (axis, taps, size) in enumerate(zip(problem.axes, kernel, x_sizes, strict=True), 2):
            last = np.arange(size) + axis.padding(size, taps)[0]
            margin = whole_tile * ((_margin(taps) + 1) * axis.stride - 1)
            first = -(-(last - (taps - 1) - margin) // axis.stride)
            dy = _largest_between(dy, at, first, (last + margin) // axis.stride)
        return dy

    return peaks


def rows(array: Array) -> Array:
    """Flattens data to [group, pixel, channel]."""
    return array.reshape(array.shape[0], math.prod(array.shape[1:-1]), array.shape[-1])


def _alike_share(terms: int) -> float:
    """Returns the share of a tile's error that its transforms make, beside a sum of `terms`.

    Equal terms are transformed with equal errors, so that share is added in full. The roundings of
    the sum itself are independent, and add in squares.
    """
    return math.sqrt(_TRANSFORM_ROUNDINGS / (_TRANSFORM_ROUNDINGS + min(terms, _RUN_STEPS) / 2))


def _sizes_of(array: Array) -> Array:
    """Takes absolute values, with zero for NaN, Inf and others that are never transformed."""
    sizes = np.abs(array)
    return np.where(sizes < _LARGEST_TRANSFORMED, sizes, 0)


def _margin(taps: int) -> int:
    return _MOST_RESULTS - 1 if taps > 1 else 0


def _largest_between(sizes: Array, axis: int, first: Array, last: Array) -> Array:
    """Returns for each i the largest of cells first[i] to last[i], with zeros beyond the axis.

    The widths differ by one at most, so two spans of the same power of two cover any of them.
    """
    before = -first.min(initial=0)
    after = max(0, last.max(initial=0) + 1 - sizes.shape[axis])
    largest = np.pad(np.moveaxis(sizes, axis, 0), [(before, after)] + [(0, 0)] * (sizes.ndim - 1))
    span = 1
    while 2 * span < (last - first).max(initial=0) + 1:
        largest = np.maximum(largest[:-span], largest[span:])
        span *= 2
    both: Array = np.maximum(largest[first + before], largest[last + before + 1 - span])
    return np.moveaxis(both, 0, axis)
