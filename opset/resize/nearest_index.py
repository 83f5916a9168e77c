"""Which input each output of a nearest resize reads. This follows ORT's float32 arithmetic."""

from collections.abc import Callable, Sequence

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import Attributes

_HALF, _ONE, _TIE_WIDTH = np.float32(0.5), np.float32(1), np.float32(1e-6)

# Each takes the output indices, the scale, and the input and output sizes, all in float32.
_Coordinate = Callable[[Array, np.float32, np.float32, np.float32], Array]


def _half_pixel(j: Array, scale: np.float32, size: np.float32, out: np.float32) -> Array:
    return (j + _HALF) / scale - _HALF


def _half_pixel_symmetric(j: Array, scale: np.float32, size: np.float32, out: np.float32) -> Array:
    offset = size * _HALF * (_ONE - out / (scale * size))
    return (float(offset) + (j.astype(np.float64) + 0.5) / float(scale) - 0.5).astype(np.float32)


def _pytorch_half_pixel(j: Array, scale: np.float32, size: np.float32, out: np.float32) -> Array:
    return _half_pixel(j, scale, size, out) if out > 1 else np.zeros_like(j)


def _align_corners(j: Array, scale: np.float32, size: np.float32, out: np.float32) -> Array:
    return j * (size - _ONE) / (out - _ONE) if out > 1 else np.zeros_like(j)


COORDINATE_MODES: dict[str, _Coordinate] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": _pytorch_half_pixel,
    "align_corners": _align_corners,
    "asymmetric": lambda j, scale, size, out: j / scale,
    "tf_half_pixel_for_nn": lambda j, scale, size, out: (j + _HALF) / scale,
}

ROUNDING_MODES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.floor(at) + (at - np.floor(at) - _HALF > _TIE_WIDTH),
    "round_prefer_ceil": lambda at: np.floor(at) + (at - np.floor(at) - _HALF >= -_TIE_WIDTH),
    "floor": np.floor,
    "ceil": np.ceil,
}


def scaled_size(size: int, scale: float) -> int:
    return int(np.float32(scale) * np.float32(size))


def source_coordinates(
    attributes: Attributes, x_shape: Sequence[int], y_shape: Sequence[int], scales: Array | None
) -> list[Array | None]:
    """Returns for each axis where in the input each output lies, or None if the axis is copied.

    If no scales are given, they follow from the two shapes.
    """
    coordinate = COORDINATE_MODES[attributes["coordinate_transformation_mode"]]
    tables = []
    for axis, (size, out) in enumerate(zip(x_shape, y_shape, strict=True)):
        scale = np.float32(out) / np.float32(size) if scales is None else np.float32(scales[axis])
        moves = out > 0 and scale != 1 and tuple(x_shape) != tuple(y_shape)
        j = np.arange(out).astype(np.float32)
        tables.append(coordinate(j, scale, np.float32(size), np.float32(out)) if moves else None)
    return tables


def source_indices(
    attributes: Attributes, x_shape: Sequence[int], y_shape: Sequence[int], scales: Array | None
) -> list[Array]:
    """Returns for each axis the index of the input that each output reads."""
    rounded = ROUNDING_MODES[attributes["nearest_mode"]]
    coordinates = source_coordinates(attributes, x_shape, y_shape, scales)
    return [
        np.clip(np.arange(out) if at is None else rounded(at).astype(np.int64), 0, size - 1)
        for at, size, out in zip(coordinates, x_shape, y_shape, strict=True)
    ]
