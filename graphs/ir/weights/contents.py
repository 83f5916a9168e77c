"""Recognises tensors that were computed by a formula, which training never produces.

A tensor whose elements are all equal passes none of these tests, since fresh parameters are so too.
"""

import numpy as np

from ortgrad.opset.core.numerics import Array

_SAMPLE = 64  # A table is judged by this many of its rows and columns.
_MASKING = -100.0  # Adding this before a softmax removes an entry. Swin adds no less.
_TOLERANCE = 1e-3


def is_uniform(array: Array) -> bool:
    flat = array.ravel()
    return bool((flat[:_SAMPLE] == flat[:1]).all() and (flat == flat[:1]).all())


def varying_axes(array: Array) -> int:
    return sum(size > 1 for size in array.shape)


def is_mask(array: Array) -> bool:
    """Whether it holds only 0 and 1, or only 0 and what a softmax takes for minus infinity."""
    x = _wide(array)
    if np.isinf(x).any():
        return True
    others = x[x != 0]
    two_levels = 0 < others.size < x.size and is_uniform(others)
    return bool(two_levels and (others[0] == 1 or others[0] <= _MASKING))


def is_round(array: Array) -> bool:
    """Whether it holds multiples of a quarter, as strides do, and is not a fresh 0 or 1."""
    x = _wide(array)
    return bool((x * 4 == np.rint(x * 4)).all() and (x.max() > 1 or not is_uniform(x)))


def is_ramp(array: Array) -> bool:
    """Whether it steps evenly along its only axis, as the bins of a soft argmax do."""
    return varying_axes(array) == 1 and _steps_evenly(_wide(array).ravel(), array)


def is_geometric(array: Array) -> bool:
    """Whether it falls by a constant factor, as the frequencies of a position encoding do."""
    x = _wide(array).ravel()[:_SAMPLE]
    falls = varying_axes(array) == 1 and bool(x.min() > 0 and x[-1] < x[0] / 4)
    return falls and _steps_evenly(np.log(x), array)


def is_grid(array: Array) -> bool:
    """Whether it repeats a few evenly spaced values, as the coordinates of pixels do."""
    if varying_axes(array) < 2:
        return False
    levels = np.unique(_wide(array))
    wide = np.ptp(levels) >= max(np.abs(levels).max() / 2, 0.5)
    return bool(wide and 2 * levels.size <= array.size) and _steps_evenly(levels, array)


def is_sinusoid(array: Array) -> bool:
    """Whether it is a table of sines, as a position encoding or a Fourier basis is."""
    if varying_axes(array) < 2:
        return False
    table = array.squeeze()
    rows = table.reshape(-1, table.shape[-1])[:_SAMPLE, :_SAMPLE]
    return _oscillates(rows, _tolerance(array)) or _oscillates(rows.T, _tolerance(array))


def repeats_sines(array: Array) -> bool:
    """Whether it spans a sine's range and repeats itself, as a 2-D position encoding does."""
    if varying_axes(array) < 2 or array.dtype.itemsize < 4:  # Narrow types repeat by rounding.
        return False
    return bool(0.8 < np.abs(array).max() <= 1 and 3 <= np.unique(array).size <= array.size / 2)


def is_classic_filter(weight: Array) -> bool:
    """Whether each kernel is even or odd about its centre, as a blur's or a Sobel filter's is."""

    def is_symmetric(kernels: Array) -> bool:
        x = _wide(kernels)
        limit = 1e-5 * np.abs(x).max(1)
        even, odd = (np.abs(x - sign * x[:, ::-1]).max(1) <= limit for sign in (1, -1))
        return bool((even | odd).all())

    kernels = weight.reshape(weight.shape[0] * weight.shape[1], -1)
    if kernels.shape[1] < 2 or not is_symmetric(kernels[:_SAMPLE]):
        return False
    return is_symmetric(kernels) and bool(_wide(kernels).any())


def scales_colours(weight: Array) -> bool:
    """Whether a 1x1 convolution only scales each colour by itself."""
    colours = weight.shape[0]
    if colours not in (3, 4) or weight.size != colours**2 or weight.shape[1] != colours:
        return False
    return bool(
        np.array_equal(_wide(weight).reshape(colours, -1) != 0, np.eye(colours, dtype=bool))
    )


def _oscillates(rows: Array, tolerance: float) -> bool:
    """Whether nearly every column obeys x[n - 1] + x[n + 1] = 2 cos(w) x[n], for a w of its own."""
    x = _wide(rows)
    if len(x) < 5 or not (x.min() < 0 < x.max() or x.max() == 1) or np.ptp(x) < np.abs(x).max() / 2:
        return False
    a, b, c, d = x[:-3], x[1:-2], x[2:-1], x[3:]
    holds = np.abs((a + c) * c - (b + d) * b) <= tolerance * (a * a + b * b + c * c + d * d)
    moves = (a != b) | (c != d)
    return bool(moves.mean() > 0.25 and holds[moves].mean() > 0.9)


def _steps_evenly(x: Array, stored: Array) -> bool:
    steps = np.diff(x)
    if steps.size < 2 or not np.isfinite(steps).all() or not steps.all():
        return False
    return bool(np.ptp(steps) <= min(_tolerance(stored) * np.ptp(x), np.abs(steps).min() / 4))


def _tolerance(stored: Array) -> float:
    """Returns the relative error that is allowed, which in bf16 and fp16 is a few roundings."""
    return _TOLERANCE if stored.dtype.itemsize >= 4 else 2e-2


def _wide(array: Array) -> Array:
    return array.astype(np.float64)
