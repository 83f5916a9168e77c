"""What math="fast" allows: the error of Winograd's algorithm, which mixes all of a tile's cells.

Tiles may lie anywhere, so each result is charged with every cell that could share a tile with it.
Data here is [group, batch, *spatial, channel], as in the reference.
"""

from collections.abc import Sequence

import numpy as np

from ortgrad.opset.conv_problem import ConvProblem
from ortgrad.opset.numerics import UNBOUNDED, Array

_TAPS_BY_STRIDE = {1: (1, 3, 5, 7), 2: (3, 4)}
_LEAST_CHANNELS = 8
_MOST_RESULTS = 7  # Along an axis of a tile, for each phase of the stride.

# The kernels choose tiles whose error has a root mean square of at most 5e-6, relative to
# ‖w‖ · rms(x). It is up to three times that in a tile's corner, and we allow eight deviations.
TILE_ROUNDOFF = 5e-6 * 3 * 8
_OVERFLOWS = 2.0**100  # Transforms enlarge values, which must stay below 2¹²⁸.


def may_be_tiled(problem: ConvProblem, kernel: Sequence[int], channels: Sequence[int]) -> bool:
    """`channels` are a group's inputs and outputs."""
    suits = (
        taps in _TAPS_BY_STRIDE.get(axis.stride, ()) and (taps == 1 or axis.dilation == 1)
        for axis, taps in zip(problem.axes, kernel, strict=True)
    )
    return all(suits) and max(kernel) > 1 and min(channels) >= _LEAST_CHANNELS


def peaks_of_x(
    problem: ConvProblem, kernel: Sequence[int], x: Array, y_sizes: Sequence[int]
) -> Array:
    """For each place of Y, the largest size in X that a tile around it can read."""
    x = sizes_of(x)
    for index, (axis, taps, size) in enumerate(zip(problem.axes, kernel, y_sizes, strict=True), 2):
        first = np.arange(size) * axis.stride - axis.padding(x.shape[index], taps)[0]
        margin = _margin(taps) * axis.stride
        x = _largest_between(x, index, first - margin, first + taps - 1 + margin)
    return x


def peaks_of_dy(
    problem: ConvProblem, kernel: Sequence[int], dy: Array, x_sizes: Sequence[int]
) -> Array:
    """For each place of dX, the same in dY."""
    dy = sizes_of(dy)
    for index, (axis, taps, size) in enumerate(zip(problem.axes, kernel, x_sizes, strict=True), 2):
        last = np.arange(size) + axis.padding(size, taps)[0]
        margin = (_margin(taps) + 1) * axis.stride - 1
        first = -(-(last - (taps - 1) - margin) // axis.stride)
        dy = _largest_between(dy, index, first, (last + margin) // axis.stride)
    return dy


def tap_norms(w: Array) -> Array:
    """[group, output, input]: the Euclidean norm over the taps."""
    norms: Array = np.sqrt(np.square(sizes_of(w)).sum(tuple(range(2, w.ndim - 1))))
    return norms


def widened(direct_error: Array, total: Array) -> Array:
    """The error of either algorithm. `total` sums one factor's sizes times the other's peaks."""
    return np.where(total < _OVERFLOWS, np.maximum(direct_error, TILE_ROUNDOFF * total), UNBOUNDED)


def sizes_of(array: Array) -> Array:
    sizes = np.abs(array)
    return np.where(sizes < _OVERFLOWS, sizes, np.inf)


def _margin(taps: int) -> int:
    return _MOST_RESULTS - 1 if taps > 1 else 0


def _largest_between(sizes: Array, axis: int, first: Array, last: Array) -> Array:
    """Cell i of the result is the largest of cells first[i] to last[i]. Those outside are zero.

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
