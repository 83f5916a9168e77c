"""Convolution in float64: one matrix product for each tap. Padding is never read.

Inside, data is [group, batch, *spatial, channel] and a filter is [group, output, *taps, input].
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from ortgrad.opset.conv import winograd_bound
from ortgrad.opset.conv.problem import ConvAxis, ConvProblem
from ortgrad.opset.conv.winograd_bound import rows
from ortgrad.opset.core.numerics import FLUSHED, TF32_ROUNDOFF, Array, sum_roundoff, widen
from ortgrad.opset.core.operator import Operands
from ortgrad.opset.core.sums import Total, roundoff_along, roundoff_of_sums

Reference = Callable[[Operands[Array]], list[Array]]
Index = tuple[slice | int, ...]
_LEADING = (slice(None), slice(None))


def forward(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    y_shape = cast(tuple[int, ...], problem.output_shape("X", node["X"].shape, node["W"].shape))
    x, w = _grouped_data(problem, node["X"]), _grouped_filter(problem, node["W"], node["X"])
    y = _grouped_data(problem, np.zeros(y_shape))
    for tap, inputs, outputs in _taps(problem, x, w, y):
        y[outputs] += (rows(x[inputs]) @ w[tap].swapaxes(1, 2)).reshape(y[outputs].shape)
    return [_ungrouped_data(problem, y, node.get("B"))]


def data_gradient(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["dY"].ndim - 2)
    dy, w = _grouped_data(problem, node["dY"]), _grouped_filter(problem, node["W"], node["dY"])
    dx = _grouped_data(problem, np.zeros(node["x_shape"]))
    for tap, inputs, outputs in _taps(problem, dx, w, dy):
        dx[inputs] += (rows(dy[outputs]) @ w[tap]).reshape(dx[inputs].shape)
    return [_ungrouped_data(problem, dx, node.get("B"))]


def weight_gradient(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    dy, x = _grouped_data(problem, node["dY"]), _grouped_data(problem, node["X"])
    dw = _sum_by_tap(problem, node.attributes["kernel_shape"], dy, x)
    return [_ungrouped_filter(problem, dw), rows(dy).sum(1).ravel()]


def forward_error(node: Operands[Array]) -> list[Array]:
    return [_correlation_error(forward, node, "X")]


def data_gradient_error(node: Operands[Array]) -> list[Array]:
    return [_correlation_error(data_gradient, node, "dY")]


def _correlation_error(reference: Reference, node: Operands[Array], port: str) -> Array:
    """Bounds either direction that correlates the data at `port` with a filter."""
    problem = ConvProblem.of(node.attributes, node["W"].ndim - 2)
    source, w = _grouped_data(problem, node[port]), _grouped_filter(problem, node["W"], node[port])
    (sizes,) = _sizes_of_terms(reference, node)
    sizes, kernel = _grouped_data(problem, sizes), w.shape[2:-1]
    is_forward = port == "X"
    by_source = w.swapaxes(1, -1) if is_forward else w
    terms = math.prod(by_source.shape[1:-1]) + 1

    def over_windows(values: Array) -> Array:
        pixels, sums = values.sum(-1, keepdims=True), np.zeros((*sizes.shape[:-1], 1))
        x, y = (pixels, sums) if is_forward else (sums, pixels)
        for _, inputs, outputs in _taps(problem, x, w, y):
            sums[outputs if is_forward else inputs] += pixels[inputs if is_forward else outputs]
        return sums

    def over_weights(values: Array) -> Array:
        return np.asarray(values.sum(tuple(range(1, w.ndim - 1)), keepdims=True))

    relative = _roundoff(terms, (source, over_windows), (by_source, over_weights))
    error = _sum_error(node, relative, sizes, terms)
    if _may_be_tiled(problem, node, w):
        peaks_of = winograd_bound.peaks_of_x if is_forward else winograd_bound.peaks_of_dy
        peaks = peaks_of(problem, kernel, sizes.shape[2:-1])
        error += winograd_bound.correlation_error(source, by_source, peaks)
    return _ungrouped_data(problem, error, None)


def weight_gradient_error(node: Operands[Array]) -> list[Array]:
    problem = ConvProblem.of(node.attributes, node["X"].ndim - 2)
    dy, x = _grouped_data(problem, node["dY"]), _grouped_data(problem, node["X"])
    sizes, db_sizes = _sizes_of_terms(weight_gradient, node)
    sizes, terms = _grouped_filter(problem, sizes, sizes), math.prod(dy.shape[1:-1])

    def over_pixels(values: Array) -> Array:
        return np.asarray(values.sum(tuple(range(1, x.ndim - 1)), keepdims=True))

    def over_dy(values: Array) -> Array:
        return over_pixels(values).swapaxes(1, -1)

    error = _sum_error(node, _roundoff(terms, (dy, over_dy), (x, over_pixels)), sizes, terms)
    if _may_be_tiled(problem, node, sizes):
        kernel = sizes.shape[2:-1]
        peaks = winograd_bound.peaks_of_x(problem, kernel, dy.shape[2:-1])
        sum_by_tap = functools.partial(_sum_by_tap, problem, kernel)
        error += winograd_bound.gradient_error(dy, x, peaks, sum_by_tap)
    db_error = _sum_error(node, roundoff_along(rows(dy), 1).ravel(), db_sizes, terms)
    return [_ungrouped_filter(problem, error), db_error]


def _sum_by_tap(problem: ConvProblem, kernel: Sequence[int], dy: Array, x: Array) -> Array:
    dw = np.zeros((problem.groups, dy.shape[-1], *kernel, x.shape[-1]))
    for tap, inputs, outputs in _taps(problem, x, dw, dy):
        dw[tap] = rows(dy[outputs]).swapaxes(1, 2) @ rows(x[inputs])
    return dw


def _may_be_tiled(problem: ConvProblem, node: Operands[Array], w: Array) -> bool:
    return node.attributes["math"] != "strict" and winograd_bound.may_be_tiled(
        problem, w.shape[2:-1], (w.shape[1], w.shape[-1])
    )


def _sizes_of_terms(reference: Reference, node: Operands[Array]) -> list[Array]:
    """Sums the sizes of each result's terms, by applying the operator to the inputs' sizes."""
    sizes = {port: np.abs(array) for port, array in node.inputs.items()}
    return reference(Operands(node.attributes, sizes))


def _roundoff(terms: int, first: tuple[Array, Total], second: tuple[Array, Total]) -> Array:
    """Bounds the relative error of sums of products, which repeat only where both factors do."""
    relative = roundoff_of_sums(first[0], terms, first[1])
    # Data that hardly repeats spares a pass over the other factor, at the price of a tenth.
    if (relative <= 1.1 * sum_roundoff(terms)).all():
        return relative
    return np.minimum(relative, roundoff_of_sums(second[0], terms, second[1]))


def _sum_error(node: Operands[Array], relative: Array, sizes: Array, terms: int) -> Array:
    if node.attributes["math"] == "tf32" and next(iter(node.inputs.values())).itemsize >= 4:
        relative = relative + (1 + TF32_ROUNDOFF) ** 2 - 1  # Both factors of a term are rounded.
    return np.asarray(relative * sizes + terms * FLUSHED)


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


def _ungrouped_filter(problem: ConvProblem, w: Array) -> Array:
    w = w.reshape(w.shape[0] * w.shape[1], *w.shape[2:])
    return w if problem.channels_last else np.moveaxis(w, -1, 1)


def _taps(
    problem: ConvProblem, x: Array, w: Array, y: Array
) -> Iterator[tuple[Index, Index, Index]]:
    """Yields each tap's place in the filter, and the inputs and outputs that it connects."""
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
