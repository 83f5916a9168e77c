"""Convolution in float64: one matrix product for each tap. Padding is never read.

Inside, data is [group, batch, *spatial, channel] and a filter is [group, output, *taps, input].
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from ortgrad.opset import conv_tiles
from ortgrad.opset.conv_problem import ConvAxis, ConvProblem
from ortgrad.opset.numerics import FLUSHED, TF32_ROUNDOFF, Array, sum_roundoff, widen
from ortgrad.opset.operator import Operands

Index = tuple[slice | int, ...]
_LEADING = (slice(None), slice(None))


def forward(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    y_shape = cast(tuple[int, ...], problem.output_shape("X", node["X"].shape, node["W"].shape))
    x, w = _grouped_data(problem, node["X"]), _grouped_filter(problem, node["W"], node["X"])
    y = _grouped_data(problem, np.zeros(y_shape))
    for tap, inputs, outputs in _taps(problem, x, w, y):
        y[outputs] += (_rows(x[inputs]) @ w[tap].swapaxes(1, 2)).reshape(y[outputs].shape)
    return [_ungrouped_data(problem, y, node.get("B"))]


def data_gradient(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["dY"].ndim - 2)
    dy, w = _grouped_data(problem, node["dY"]), _grouped_filter(problem, node["W"], node["dY"])
    dx = _grouped_data(problem, np.zeros(node["x_shape"]))
    for tap, inputs, outputs in _taps(problem, dx, w, dy):
        dx[inputs] += (_rows(dy[outputs]) @ w[tap]).reshape(dx[inputs].shape)
    return [_ungrouped_data(problem, dx, node.get("B"))]


def weight_gradient(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    dy, x = _grouped_data(problem, node["dY"]), _grouped_data(problem, node["X"])
    dw = np.zeros((problem.groups, dy.shape[-1], *node.attributes["kernel_shape"], x.shape[-1]))
    for tap, inputs, outputs in _taps(problem, x, dw, dy):
        dw[tap] = _rows(dy[outputs]).swapaxes(1, 2) @ _rows(x[inputs])
    dw = dw.reshape(problem.groups * dy.shape[-1], *dw.shape[2:])
    return [dw if problem.channels_last else np.moveaxis(dw, -1, 1), _rows(dy).sum(1).ravel()]


def forward_error(node: Operands[Array]) -> list[Array]:
    (error,) = _sum_error(forward, node, terms=math.prod(node["W"].shape[1:]) + 1)
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    w = _grouped_filter(problem, node["W"], node["X"])
    if not _may_be_tiled(problem, node, w):
        return [error]
    x = _grouped_data(problem, node["X"])
    peaks = conv_tiles.peaks_of_x(problem, w.shape[2:-1], x, _spatial(problem, error))
    return [_with_tile_error(problem, error, peaks, conv_tiles.tap_norms(w).swapaxes(1, 2))]


def data_gradient_error(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["W"].ndim - 2)
    w = _grouped_filter(problem, node["W"], node["dY"])
    (error,) = _sum_error(data_gradient, node, terms=math.prod(w.shape[1:-1]) + 1)
    if not _may_be_tiled(problem, node, w):
        return [error]
    dy = _grouped_data(problem, node["dY"])
    peaks = conv_tiles.peaks_of_dy(problem, w.shape[2:-1], dy, _spatial(problem, error))
    return [_with_tile_error(problem, error, peaks, conv_tiles.tap_norms(w))]


def weight_gradient_error(node: Operands[Array]) -> list[Array]:
    channels = node["dY"].shape[-1 if node.attributes["channels_last"] else 1]
    error, db_error = _sum_error(weight_gradient, node, terms=node["dY"].size // max(channels, 1))
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    dw = _grouped_filter(problem, error, error)
    if not _may_be_tiled(problem, node, dw):
        return [error, db_error]
    dy, x = _grouped_data(problem, node["dY"]), _grouped_data(problem, node["X"])
    peaks = conv_tiles.peaks_of_x(problem, dw.shape[2:-1], x, dy.shape[2:-1])
    total = _rows(conv_tiles.sizes_of(dy)).swapaxes(1, 2) @ _rows(peaks)
    for_every_tap = problem.join(channels, dw.shape[-1], (1,) * len(problem.axes))
    return [
        conv_tiles.widened(error, total.reshape(cast(tuple[int, ...], for_every_tap))),
        db_error,
    ]


def _may_be_tiled(problem: ConvProblem, node: Operands[Array], w: Array) -> bool:
    return node.attributes["math"] != "strict" and conv_tiles.may_be_tiled(
        problem, w.shape[2:-1], (w.shape[1], w.shape[-1])
    )


def _with_tile_error(problem: ConvProblem, error: Array, peaks: Array, norms: Array) -> Array:
    total = (_rows(peaks) @ norms).reshape(*peaks.shape[:-1], norms.shape[-1])
    return conv_tiles.widened(error, _ungrouped_data(problem, total, None))


def _spatial(problem: ConvProblem, array: Array) -> tuple[int, ...]:
    return array.shape[1:-1] if problem.channels_last else array.shape[2:]


def _sum_error(
    rule: Callable[[Operands[Array]], list[Array]], node: Operands[Array], terms: int
) -> list[Array]:
    """A linear operator, applied to the sizes of its inputs, sums the sizes of its terms."""
    sizes = Operands(node.attributes, {port: np.abs(array) for port, array in node.inputs.items()})
    relative = sum_roundoff(terms)
    if node.attributes["math"] == "tf32" and next(iter(node.inputs.values())).itemsize >= 4:
        relative += (1 + TF32_ROUNDOFF) ** 2 - 1  # Both factors of a term are rounded.
    return [relative * total + terms * FLUSHED for total in rule(sizes)]


def _channels_last(problem: ConvProblem, array: Array) -> Array:
    return widen(array if problem.channels_last else np.moveaxis(array, 1, -1))


def _grouped_data(problem: ConvProblem, array: Array) -> Array:
    array = _channels_last(problem, array)
    split = array.reshape(*array.shape[:-1], problem.groups, array.shape[-1] // problem.groups)
    return np.ascontiguousarray(np.moveaxis(split, -2, 0))


def _ungrouped_data(problem: ConvProblem, array: Array, bias: Array | None) -> Array:
    channels = problem.groups * array.shape[-1]
    merged = np.moveaxis(array, 0, -2).reshape(*array.shape[1:-1], channels)
    if bias is not None:
        merged = merged + widen(bias)
    return merged if problem.channels_last else np.moveaxis(merged, -1, 1)


def _grouped_filter(problem: ConvProblem, w: Array, data: Array) -> Array:
    if data.itemsize < 4:  # A master weight is rounded to the data's type.
        w = w.astype(data.dtype)
    w = _channels_last(problem, w)
    return w.reshape(problem.groups, w.shape[0] // problem.groups, *w.shape[1:])


def _rows(array: Array) -> Array:
    return array.reshape(array.shape[0], math.prod(array.shape[1:-1]), array.shape[-1])


def _taps(
    problem: ConvProblem, x: Array, w: Array, y: Array
) -> Iterator[tuple[Index, Index, Index]]:
    """For each tap: its place in the filter, and the inputs and outputs that it connects."""
    sizes = zip(problem.axes, x.shape[2:-1], w.shape[2:-1], y.shape[2:-1], strict=True)
    by_axis = [list(_axis_taps(*axis, problem.flips_filter)) for axis in sizes]
    for meeting in itertools.product(*by_axis):
        tap, inputs, outputs = zip(*meeting, strict=True)
        yield _LEADING + tap, _LEADING + inputs, _LEADING + outputs


def _axis_taps(
    axis: ConvAxis, size: int, kernel: int, outputs: int, flipped: bool
) -> Iterator[Sequence[int | slice]]:
    pad, _ = axis.padding(size, kernel)
    for tap in range(kernel):
        cells = np.arange(outputs) * axis.stride + tap * axis.dilation - pad
        (inside,) = np.nonzero((cells >= 0) & (cells < size))
        if inside.size:
            first, last = inside[0], inside[-1]
            yield (
                kernel - 1 - tap if flipped else tap,
                slice(cells[first], cells[last] + 1, axis.stride),
                slice(first, last + 1),
            )
