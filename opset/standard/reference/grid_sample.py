"""GridSample over any number of axes. onnx.reference recurses for each element."""

import itertools
import math

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.interpolation import cubic, triangle

_CUBIC_SLOPE = -0.75


def grid_sample(call: Call) -> list[Array]:
    x, grid = np.moveaxis(call.x, 1, -1), call.input(1)
    require(x.dtype.kind == "f", "ONNX does not say how it rounds to integers")
    places = np.moveaxis(grid, -1, 0)[::-1]  # The grid names the last axis first.
    axes = [_taps(call, at, size) for at, size in zip(places, x.shape[1:-1], strict=True)]
    examples = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    y = np.zeros((*grid.shape[:-1], x.shape[-1]))
    for corner in itertools.product(*axes):
        cells, factors = zip(*corner, strict=True)
        weights = np.asarray(math.prod(factors))[..., None]
        y += np.where(weights == 0, 0, x[examples, *cells] * weights)
    return [np.moveaxis(y, -1, 1)]


def _taps(call: Call, place: Array, size: int) -> list[tuple[Array, Array]]:
    """Returns the cell and the weight of each tap along one axis, for places from -1 to 1."""
    margin = 0 if call.attributes["align_corners"] else 0.5
    low, span = -margin, size - 1 + 2 * margin
    at, mode = low + (place + 1) / 2 * span, call.attributes["mode"].removeprefix("bi")
    if mode == "nearest":
        taps = [(np.rint(at), np.ones(at.shape))]
    elif mode == "linear":
        taps = [(cell, triangle(cell - at)) for cell in (np.floor(at), np.floor(at) + 1)]
    else:
        cells = (np.floor(at) + offset for offset in (-1, 0, 1, 2))
        taps = [(cell, cubic(cell - at, _CUBIC_SLOPE)) for cell in cells]

    padded = []
    for cell, weight in taps:
        source, share = cell, weight
        if call.attributes["padding_mode"] == "zeros":
            share = weight * ((cell >= 0) & (cell < size))
        elif call.attributes["padding_mode"] == "reflection" and span:
            source = low + span - np.abs((cell - low) % (2 * span) - span)
        padded.append((np.clip(np.nan_to_num(source), 0, size - 1).astype(np.int64), share))
    return padded
