"""Pools and resizes, each of which has an operator of ours for its gradient."""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule
from ortgrad.opset.errors import require
from ortgrad.opset.operator import DOMAIN, INTERNAL_DOMAIN

_WINDOW = ("kernel_shape", "strides", "pads", "auto_pad", "dilations", "ceil_mode")


def _pool(kind: str) -> Rule:
    def rule(op: Emitter, node: Forward, dy: ir.Value, *indices: None) -> Gradients:
        window = node.pick(*_WINDOW, "count_include_pad")
        given = {name: value for name, value in window.items() if value not in ("", (), [])}
        return [op("PoolGrad", dy, node.x, domain=INTERNAL_DOMAIN, kind=kind, **given)]

    return rule


def _scales(op: Emitter, node: Forward, index: int) -> ir.Value | None:
    scales = node.optional(index)
    return None if scales is None or op.analysis.shape(scales) == (0,) else op.widen(scales)


def _nearest(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    operands = (dy, op.shape(node.x), _scales(op, node, 1))
    return [op("NearestInterpGrad", *operands, domain=DOMAIN, **node.attributes)]


def _linear(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    attributes, scales = node.attributes, _scales(op, node, 2)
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


RULES: dict[str, Rule] = {
    "AveragePool": _pool("average"),
    "MaxPool": _pool("max"),
    "NearestInterp": _nearest,
    "Resize": _linear,
}
