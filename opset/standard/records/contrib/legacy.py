"""The experimental operators that ONNX dropped at opset 10, and that ORT still runs before it."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference.contrib import legacy

_END = 2**63 - 1
_ELEMENTWISE = Trait.FUSED | Trait.ELEMENTWISE


def scaled(op: Builder, function: str, x: ir.Value, alpha: float, beta: float) -> ir.Value:
    """Returns alpha · function(beta · x)."""
    return op(function, x * beta) * alpha


def _image_scaler(op: Builder, node: Node) -> ir.Value:
    bias = np.array(node["bias"], op.float_type.numpy()).reshape(-1, 1, 1)
    return op("Add", node.x * node["scale"], bias)


def _crop(op: Builder, node: Node) -> ir.Value:
    """`scale` is the size of the result. Without it, the right and bottom borders tell that."""
    (left, top, right, bottom), size = node["border"], node["scale"]
    ends = [top + size[0], left + size[1]] if size else [-bottom or _END, -right or _END]
    return op("Slice", node.x, [top, left], ends, [2, 3])


RECORDS = (
    Record(
        "Affine",
        _ELEMENTWISE,
        decomposition=lambda op, node: node.x * node["alpha"] + node["beta"],
        reference=lambda call: [call.x * call.attributes["alpha"] + call.attributes["beta"]],
    ),
    Record(
        "Scale",
        _ELEMENTWISE,
        decomposition=lambda op, node: node.x * node["scale"],
        reference=lambda call: [call.x * call.attributes["scale"]],
    ),
    Record(
        "ScaledTanh",
        _ELEMENTWISE,
        decomposition=lambda op, node: scaled(op, "Tanh", node.x, node["alpha"], node["beta"]),
        reference=legacy.activation("ScaledTanh"),
    ),
    Record(
        "ParametricSoftplus",
        _ELEMENTWISE,
        decomposition=lambda op, node: scaled(op, "Softplus", node.x, node["alpha"], node["beta"]),
        reference=legacy.activation("ParametricSoftplus"),
    ),
    Record(
        "ImageScaler",
        Trait.FUSED,
        shape_rule=shape_rules.like_input,
        decomposition=_image_scaler,
        reference=legacy.image_scaler,
    ),
    Record(
        "DynamicSlice",
        Trait.FUSED | Trait.MOVES_DATA,
        data=1,
        decomposition=lambda op, node: op("Slice", *node.inputs),
        reference=legacy.dynamic_slice,
    ),
    Record("Crop", Trait.FUSED, decomposition=_crop, reference=legacy.crop),
)
