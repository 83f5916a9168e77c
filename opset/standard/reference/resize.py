"""Resize and Upsample in every mode, one axis at a time.

Sizes and coordinates are computed in float32, as in runtimes and in our own operators. In float64,
as onnx.reference has them, an output can get another size or another nearest cell.
"""

import dataclasses
import math

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.resize.nearest_index import COORDINATE_MODES, ROUNDING_MODES, scaled_size
from ortgrad.opset.resize.taps import Taps
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.interpolation import cubic, triangle

_FIRST_OPSET_WITH_COORDINATE_MODES = 11
CROP = "tf_crop_and_resize"


@dataclasses.dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    out: int
    scale: np.float32
    region: Array  # The start and end of the part that is cropped, as shares of the axis.


def resize(call: Call) -> list[Array]:
    y, axes, nearest = call.x, _axes(call), call.attributes["mode"] == "nearest"
    require(nearest or y.dtype.kind == "f", "ONNX does not say how it rounds to integers")
    transformation = call.attributes.get("coordinate_transformation_mode", "asymmetric")
    if transformation != CROP and all(axis.out == axis.size for axis in axes):
        return [y]
    outside = np.zeros([1] * y.ndim, bool)
    for axis in axes:
        # ORT's antialiasing leaves an axis alone if its size stays, whatever its scale.
        kept = axis.out == axis.size if call.attributes.get("antialias") else axis.scale == 1
        if kept and axis.region.tolist() == [0, 1]:
            continue
        at = _coordinates(axis, transformation)
        y = (
            y.take(_nearest(call, axis, at), axis.index)
            if nearest
            else _taps(call, axis, at).apply(y)
        )
        if transformation == CROP:
            beyond = (at < 0) | (at > axis.size - 1)
            outside = outside | beyond.reshape(-1, *[1] * (y.ndim - 1 - axis.index))
    if outside.any():
        y = np.where(outside, np.array(call.attributes["extrapolation_value"]).astype(y.dtype), y)
    return [y]


def _axes(call: Call) -> list[_Axis]:
    shape = call.x.shape
    indices = [index % len(shape) for index in call.attributes.get("axes") or range(len(shape))]
    sizes = [shape[index] for index in indices]
    outs, scales = _outputs_and_scales(call, sizes)
    regions = np.array([[0, 1]] * len(indices), np.float32)
    if call.attributes.get("coordinate_transformation_mode") == CROP:
        regions = call.input(1).astype(np.float32).reshape(2, -1).T
    return [_Axis(*each) for each in zip(indices, sizes, outs, scales, regions, strict=True)]


def _outputs_and_scales(call: Call, sizes: list[int]) -> tuple[list[int], Array]:
    given = call.optional(1 if call.opset < _FIRST_OPSET_WITH_COORDINATE_MODES else 2)
    scales = np.array(call.attributes.get("scales", () if given is None else given), np.float32)
    if scales.size:
        return list(map(scaled_size, sizes, scales)), scales
    outs, lengths = call.input(3), np.array(sizes, np.float32)
    scales = np.where(lengths > 0, outs.astype(np.float32) / np.maximum(lengths, 1), np.float32(1))
    policy = call.attributes.get("keep_aspect_ratio_policy", "stretch")
    if policy != "stretch":
        scales[:] = scales.min() if policy == "not_larger" else scales.max()
        outs = np.floor(widen(scales * lengths) + 0.5)
    return [int(out) for out in outs], scales


def _coordinates(axis: _Axis, transformation: str) -> Array:
    j, size, out = np.arange(axis.out, dtype=np.float32), *map(np.float32, (axis.size, axis.out))
    if transformation != CROP:
        return COORDINATE_MODES[transformation](j, axis.scale, size, out)
    start, end = axis.region
    if axis.out > 1:
        return np.asarray(start * (size - 1) + j * (end - start) * (size - 1) / (out - 1))
    return np.full_like(j, (start + end) * (size - 1) / 2)


def _nearest(call: Call, axis: _Axis, at: Array) -> Array:
    """Rounds coordinates to cells. Before `nearest_mode`, an axis that shrinks was rounded up."""
    mode = call.attributes.get("nearest_mode", "ceil" if axis.scale < 1 else "floor")
    return np.clip(ROUNDING_MODES[mode](at).astype(np.int64), 0, axis.size - 1)


def _taps(call: Call, axis: _Axis, at: Array) -> Taps:
    """Returns the filter's taps. Without `exclude_outside`, one beyond the border reads it."""
    is_cubic = call.attributes["mode"] == "cubic"
    stretch = max(1 / float(axis.scale), 1) if call.attributes.get("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    centres = widen(at if is_cubic or stretch > 1 else np.clip(at, 0, axis.size - 1))[:, None]
    cells = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    distances = (cells - centres) / stretch
    weights = (
        cubic(distances, call.attributes["cubic_coeff_a"]) if is_cubic else triangle(distances)
    )
    if call.attributes.get("exclude_outside"):
        weights = weights * ((cells >= 0) & (cells < axis.size))
    weights = weights / weights.sum(1, keepdims=True)
    return Taps(axis.index, axis.size, np.clip(cells, 0, axis.size - 1), weights)
