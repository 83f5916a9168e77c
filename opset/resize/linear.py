"""LinearInterp and LinearInterpGrad: Resize's linear mode, on any axes.

They take their ports, shapes and float32 coordinates from the nearest operators. An output that
lies exactly on an input reads nothing else.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands
from ortgrad.opset.resize import linear_lowering, taps
from ortgrad.opset.resize.nearest import (
    NEAREST_INTERP,
    NEAREST_INTERP_GRAD,
    given_scales,
    output_shape,
)
from ortgrad.opset.resize.nearest_index import COORDINATE_MODES, source_coordinates

_ATTRIBUTES = (Attribute.choice("coordinate_transformation_mode", *COORDINATE_MODES),)


def _taps(node: Operands[Array], x_shape: Sequence[int], y_shape: Sequence[int]) -> list[taps.Taps]:
    coordinates = source_coordinates(node.attributes, x_shape, y_shape, given_scales(node))
    axes = []
    for axis, (size, out, at) in enumerate(zip(x_shape, y_shape, coordinates, strict=True)):
        if at is None and size == out:
            continue
        at = np.clip(widen(np.arange(out) if at is None else at), 0, size - 1)
        ends, beyond = np.stack([np.floor(at), np.ceil(at)], 1), at - np.floor(at)
        axes.append(taps.Taps(axis, size, ends.astype(np.int64), np.stack([1 - beyond, beyond], 1)))
    return axes


def _forward_taps(node: Operands[Array]) -> list[taps.Taps]:
    return _taps(node, node["X"].shape, output_shape(node))


def _gradient_taps(node: Operands[Array]) -> list[taps.Taps]:
    return _taps(node, node["x_shape"].tolist(), node["dY"].shape)


LINEAR_INTERP = dataclasses.replace(
    NEAREST_INTERP,
    name="LinearInterp",
    summary="Linear resize of any axes, with the coordinates of ONNX Runtime's Resize.",
    attributes=_ATTRIBUTES,
    reference_rule=lambda node: [taps.weighted_sums(_forward_taps(node), node["X"])],
    error_rule=lambda node: [taps.weighted_sums_error(_forward_taps(node), node["X"])],
    lowering_rule=linear_lowering.forward,
    domain=INTERNAL_DOMAIN,
)

LINEAR_INTERP_GRAD = dataclasses.replace(
    NEAREST_INTERP_GRAD,
    name="LinearInterpGrad",
    summary="The gradient of LinearInterp: each dY is shared among the inputs that it blended.",
    attributes=_ATTRIBUTES,
    reference_rule=lambda node: [taps.transposed_sums(_gradient_taps(node), node["dY"])],
    error_rule=lambda node: [taps.transposed_sums_error(_gradient_taps(node), node["dY"])],
    lowering_rule=linear_lowering.gradient,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (LINEAR_INTERP, LINEAR_INTERP_GRAD)
