"""Resize and Upsample in every mode, one axis at a time.

Sizes and coordinates are computed in float32, as in runtimes and in our own operators. In float64,
as onnx.reference has them, an output can get another size or another nearest cell.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, sum_roundoff, widen
from ortgrad.opset.resize.nearest import NEAREST_INTERP
from ortgrad.opset.resize.nearest_index import COORDINATE_MODES, ROUNDING_MODES, scaled_size
from ortgrad.opset.resize.taps import Taps, weighted_sums
from ortgrad.opset.standard import ties
from ortgrad.opset.standard.bounds import Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.spatial.interpolation import (
    LINEAR,
    Filter,
    either,
    place_error,
)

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
    axes = _moving_axes(call)
    if call.attributes["mode"] == "nearest":
        y = _picked(call.x, axes, [_nearest(call, axis, _places(call, axis)) for axis in axes])
    else:
        y = _like_x(call, weighted_sums([_Kernel(call, axis).taps() for axis in axes], call.x))
    return [_extrapolated(call, axes, y, 0)]


def outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """Bounds any form. A place at the edge of a cropped axis may count as inside or outside."""
    call, axes, seen = node.call, _moving_axes(node.call), observed.get(0)
    if call.attributes["mode"] == "nearest":
        choices = _nearest_choices(call, errors.get(0))
    else:
        choices = [_blended(call, axes, errors.get(0, np.zeros(())), seen)]
    if call.attributes.get("coordinate_transformation_mode") == CROP:
        choices = [
            Outcome(_extrapolated(call, axes, each.value, lean), each.error)
            for lean in (0, -1, 1)
            for each in choices
        ]
    return [either(choices, seen)]


def nearest_outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """Settles the ties of our NearestInterp, which another runtime runs as the file's Resize."""
    x, *lists = node.inputs
    attributes = NEAREST_INTERP.bind(node.attributes, node.inputs).attributes
    call = Call(
        {**attributes, "mode": "nearest"}, [x, None, *lists], _FIRST_OPSET_WITH_COORDINATE_MODES, 1
    )
    choices = _nearest_choices(call, errors.get(0))
    return [either([Outcome(widen(each.value), each.error) for each in choices], observed.get(0))]


def _nearest_choices(call: Call, x_error: Array | None) -> list[Outcome]:
    """Returns what runtimes may give in nearest mode. They differ only at a tie between cells.

    ORT divides by the scale in float32, others multiply by its rounded reciprocal, and
    onnx.reference computes in float64. Allowing for any rounding instead would make a tie of every
    place that is exactly whole, as half of those of a plain upsampling are.
    """
    axes, tables = _moving_axes(call), []
    for axis in axes:
        exact = (
            axis.out / axis.size if axis.out / np.float32(axis.size) == axis.scale else axis.scale
        )
        inverses = 1 / axis.scale, np.float32(1 / exact)
        others = [_places(call, axis, 1 / float(each)).astype(np.float32) for each in inverses]
        others.append(_places(call, axis, float(exact)))
        found = [_nearest(call, axis, _places(call, axis))]
        found += [_nearest(call, axis, at, strict=True) for at in others]
        tables.append({cells.tobytes(): cells for cells in found}.values())
    errors = None if x_error is None else np.broadcast_to(x_error, call.x.shape)
    return [
        Outcome(
            _picked(call.x, axes, cells), None if errors is None else _picked(errors, axes, cells)
        )
        for cells in itertools.product(*tables)
    ]


def _blended(call: Call, axes: list[_Axis], x_error: Array, observed: Array | None) -> Outcome:
    kernels, x = [_Kernel(call, axis) for axis in axes], widen(call.x)
    taps = [kernel.taps() for kernel in kernels]
    plain = [dataclasses.replace(each, weights=np.abs(each.weights)) for each in taps]
    roundings = math.prod(each.indices.shape[1] for each in taps) + 2 * len(taps)
    most = weighted_sums([kernel.widest_taps() for kernel in kernels], np.abs(x) + x_error)
    y, sizes = weighted_sums(taps, x), weighted_sums(plain, np.abs(x))
    error = most * (1 + sum_roundoff(roundings)) - sizes
    if call.x.dtype.kind == "f":
        return Outcome(y, error)
    # ONNX does not say how to round to integers, and runtimes also round between the axes.
    return ties.stepped(functools.partial(_like_x, call), y, error + bool(axes), observed)


def _like_x(call: Call, y: Array) -> Array:
    if call.x.dtype.kind == "f":
        return y
    limits = np.iinfo(call.x.dtype)
    return np.asarray(np.clip(np.rint(y), limits.min, limits.max).astype(call.x.dtype))


def _picked(x: Array, axes: list[_Axis], tables: Sequence[Array]) -> Array:
    for axis, cells in zip(axes, tables, strict=True):
        x = x.take(cells, axis.index)
    return x


def _extrapolated(call: Call, axes: list[_Axis], y: Array, lean: int) -> Array:
    """Fills the places outside a cropped picture, after moving its edges by `lean` errors."""
    if call.attributes.get("coordinate_transformation_mode") != CROP:
        return y
    filler = np.array(call.attributes["extrapolation_value"]).astype(y.dtype)
    for axis in axes:
        at = _places(call, axis)
        margin = lean * place_error(at, axis.size)
        beyond = (at < -margin) | (at > axis.size - 1 + margin)
        y = np.where(beyond.reshape(-1, *[1] * (y.ndim - 1 - axis.index)), filler, y)
    return y


def _moving_axes(call: Call) -> list[_Axis]:
    axes = _axes(call)
    crops = call.attributes.get("coordinate_transformation_mode") == CROP
    if not crops and all(axis.out == axis.size for axis in axes):
        return []

    def is_kept(axis: _Axis) -> bool:
        # ORT's antialiasing leaves an axis alone if its size stays, whatever its scale.
        kept = axis.out == axis.size if call.attributes.get("antialias") else axis.scale == 1
        return bool(kept) and axis.region.tolist() == [0, 1]

    return [axis for axis in axes if not is_kept(axis)]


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


def _places(call: Call, axis: _Axis, scale: float | None = None) -> Array:
    """Returns where in the input each output lies. With a `scale`, it computes in float64."""
    real: Any = np.float32 if scale is None else np.float64
    j, size, out = np.arange(axis.out, dtype=real), real(axis.size), real(axis.out)
    transformation = call.attributes.get("coordinate_transformation_mode", "asymmetric")
    if transformation != CROP:
        return COORDINATE_MODES[transformation](j, real(scale or axis.scale), size, out)
    start, end = axis.region.astype(real)
    if axis.out > 1:
        return np.asarray(start * (size - 1) + j * (end - start) * (size - 1) / (out - 1))
    return np.full_like(j, (start + end) * (size - 1) / 2)


def _nearest(call: Call, axis: _Axis, at: Array, *, strict: bool = False) -> Array:
    """Rounds places to cells. Before `nearest_mode`, an axis that shrinks was rounded up.

    ORT takes a place that is nearly halfway between cells to be halfway. `strict` does not.
    """
    mode = call.attributes.get("nearest_mode", "ceil" if axis.scale < 1 else "floor")
    cells = ROUNDING_MODES[mode](at)
    if strict and mode.startswith("round"):
        cells = np.where(at % 1 == 0.5, cells, np.rint(at))
    return np.clip(cells.astype(np.int64), 0, axis.size - 1)


class _Kernel:
    """The filter along one axis. Without `exclude_outside`, a tap beyond the border reads it."""

    def __init__(self, call: Call, axis: _Axis) -> None:
        given, at = call.attributes, widen(_places(call, axis))[:, None]
        self._axis, self._excludes = axis, bool(given.get("exclude_outside"))
        self._filter = Filter(given["cubic_coeff_a"]) if given["mode"] == "cubic" else LINEAR
        self._stretch = max(1 / float(axis.scale), 1) if given.get("antialias") else 1
        self._reach = math.ceil(self._filter.radius * self._stretch)
        self._doubt = place_error(at, axis.size)
        self._at = np.clip(at, 0, axis.size - 1) if self._reach == 1 else at

    def taps(self) -> Taps:
        cells = np.floor(self._at) + np.arange(1 - self._reach, self._reach + 1)
        weights = self._filter(self._distances(cells)) * self._counts(cells)
        return self._table(cells, weights / weights.sum(1, keepdims=True))

    def widest_taps(self) -> Taps:
        """Returns each cell that may be read, with the largest size of its normalised weight."""
        cells = np.rint(self._at) + np.arange(-self._reach, self._reach + 1)
        distances, counts = self._distances(cells), self._counts(cells)
        weights = self._filter(distances) * counts
        # Stretching rounds the distance twice more, and the weights' sum rounds at each tap.
        doubt = self._doubt / self._stretch + 2 * UNIT_ROUNDOFF * self._filter.radius
        slack = self._filter.error(distances, doubt) * counts
        total_error = slack + sum_roundoff(cells.shape[1]) * np.abs(weights)
        least = np.abs(weights.sum(1, keepdims=True)) - total_error.sum(1, keepdims=True)
        return self._table(cells, (np.abs(weights) + slack) / np.maximum(least, 0))

    def _distances(self, cells: Array) -> Array:
        return np.asarray((cells - self._at) / self._stretch)

    def _counts(self, cells: Array) -> Array | bool:
        return (cells >= 0) & (cells < self._axis.size) if self._excludes else True

    def _table(self, cells: Array, weights: Array) -> Taps:
        axis = self._axis
        return Taps(
            axis.index, axis.size, np.clip(cells, 0, axis.size - 1).astype(np.int64), weights
        )
