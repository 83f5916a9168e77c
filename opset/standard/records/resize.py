"""Resize, Upsample and GridSample. Conversion maps a nearest Resize onto NearestInterp."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if, require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, sum_roundoff
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.resize.linear import LINEAR_INTERP
from ortgrad.opset.standard import bounds, mixing, shape_rules
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import if_accepted
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import grid_sample, resize

_FIRST_OPSET_WITH_COORDINATE_MODES = 11
_RESIZE_COORDINATE_STEPS = 4


def given_scales(op: GradientBuilder, node: Node, index: int) -> ir.Value | None:
    scales = node.optional(index)
    return None if scales is None or op.known(scales).shape == (0,) else op.widen(scales)


def _gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    attributes, scales = node.attributes, given_scales(op, node, 2)
    mode = attributes.get("mode", "nearest")
    require(
        mode != "nearest", "it has no gradient, as it is left to ONNX Runtime; `convert` says why"
    )
    require(mode == "linear", f"its mode is {mode}; only nearest and linear have a gradient")
    require(not attributes.get("antialias"), "it has no gradient with antialias")
    cropped = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    require(not cropped, "it has no gradient with tf_crop_and_resize")
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    require(policy == "stretch" or scales is not None, f"it has no gradient with {policy}")
    if scales is not None and (axes := attributes.get("axes")):
        scales = op("ScatterElements", np.ones(op.rank(node.x), np.float32), axes, scales)
    coordinates = node.pick("coordinate_transformation_mode")
    operands = (dy, op.shape(node.x), scales)
    return [op("LinearInterpGrad", *operands, domain=INTERNAL_DOMAIN, **coordinates)]


def _fast(op: Builder, node: Node) -> ir.Value:
    given, x = node.attributes, node.x
    decline_if(given.get("mode") != "linear", "it is not linear")
    decline_if(
        bool(given.get("antialias") or given.get("exclude_outside")), "it has another filter"
    )
    decline_if(
        given.get("keep_aspect_ratio_policy", "stretch") != "stretch", "it keeps its aspect ratio"
    )
    if node.opset < _FIRST_OPSET_WITH_COORDINATE_MODES:
        attributes = {"coordinate_transformation_mode": "asymmetric"}
        return if_accepted(op, LINEAR_INTERP, node.inputs, attributes)
    scales, sizes = (
        value if value and op.known(value).shape != (0,) else None
        for value in map(node.optional, (2, 3))
    )
    if axes := list(given.get("axes", ())):
        scales, sizes = _for_all_axes(op, x, axes, scales, sizes)
    attributes = node.pick("coordinate_transformation_mode")
    return if_accepted(op, LINEAR_INTERP, [x, scales, sizes], attributes)


def _for_all_axes(
    op: Builder, x: ir.Value, axes: list[int], scales: ir.Value | None, sizes: ir.Value | None
) -> tuple[ir.Value | None, ir.Value | None]:
    rank, listed = len(op.known(x).shape or ()), scales or sizes
    if listed is None or (scales and sizes) or op.known(listed).shape != (len(axes),):
        raise Declined("its lists are unclear")
    decline_if(not all(-rank <= axis < rank for axis in axes), "an axis is out of range")
    places = np.arange(rank)
    places[axes] = rank + np.arange(len(axes))
    others = np.ones(rank, np.float32) if scales else op("Shape", x)
    full = op("Gather", op("Concat", others, listed, axis=0), places)
    return (full, None) if scales else (None, full)


def _error(node: Evaluation) -> list[Array]:
    """Bounds the weighted sum, and the shift in its weights as float32 coordinates are rounded."""
    x, y = node.input(0), node.outputs[0]
    resized = [size for size, out in zip(x.shape, y.shape, strict=True) if size != out]
    largest = np.abs(x[np.isfinite(x)]).max(initial=0)
    shift = _RESIZE_COORDINATE_STEPS * UNIT_ROUNDOFF * sum(resized) * 2 * largest
    terms = 2 ** len(resized) + 2 * len(resized)
    return [sum_roundoff(terms) * np.abs(node.run_with({0: np.abs(x)})[0]) + shift]


def _is_plainly_linear(node: Node) -> bool:
    """Whether the bound holds. Other forms have negative weights, or disputed coordinates."""
    cropped = node["coordinate_transformation_mode"] == "tf_crop_and_resize"
    return node["mode"] == "linear" and not node["antialias"] and not cropped


_resizing = kind(
    Trait.RESIZES,
    data=1,
    shape_rule=shape_rules.resize,
    fast=_fast,
    reference=resize.resize,
    bound=Bound(_error, bounds.of_data, _is_plainly_linear),
)

RECORDS = (
    _resizing("Resize", gradient=_gradient, example={"mode": "linear", "sizes": [2, 4, 5, 7]}),
    _resizing("Upsample", example={"mode": "linear", "scales": np.array([1, 1, 2, 2], np.float32)}),
    Record("GridSample", reference=grid_sample.grid_sample, mixes=mixing.all_but_shared_batch),
)
