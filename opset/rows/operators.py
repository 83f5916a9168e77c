"""Layer norm and softmax along the last axis, and their gradients."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.rows import reference

_EPSILON = Attribute("epsilon", ir.AttributeType.FLOAT, 1e-5, least=0)


def _ports(*names: str, optional: bool = False) -> tuple[Port, ...]:
    return tuple(Port(name, Role.FLOAT32, optional) for name in names)


def _data(*names: str, optional: bool = False) -> tuple[Port, ...]:
    return tuple(Port(name, Role.DATA, optional) for name in names)


def _shapes(node: Operands[ValueInfo], data: str) -> list[Shape | None]:
    """Checks the other inputs against the data, and returns its shape and that of one row."""
    shape = node[data].shape
    require(shape != (), "its data must have at least one axis")
    row = shape[-1:] if shape else (None,)
    for name, wanted in (("dY", shape), ("Z", shape), ("scale", row), ("B", row)):
        expect_shape(name, node.get(name), wanted)
    return [shape, row]


def _layer_norm_gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    shape, row = _shapes(node, "X")
    return [shape, row, row]


def _lower_layer_norm(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    x = op.cast(node["X"])
    return [op("LayerNormalization", x, node["scale"], node.get("B"), **node.attributes)]


def _lower_layer_norm_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    dy, x = op.cast(node["dY"]), op.cast(node["X"])
    deviation = x - op("ReduceMean", x, [-1])
    std = op("Sqrt", op("ReduceMean", deviation * deviation, [-1]) + node.attributes["epsilon"])
    normal = deviation / std
    scaled = dy * node["scale"]
    level, along = (op("ReduceMean", each, [-1]) for each in (scaled, scaled * normal))
    sums = (op.sum(op("Flatten", each, axis=-1), [0], keepdims=0) for each in (dy * normal, dy))
    dx = (scaled - level - normal * along) / std
    return [dx + op.cast(node["Z"]) if "Z" in node.inputs else dx, *sums]


def _lower_softmax_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    return [(node["dY"] - op.sum(node["dY"] * node["Y"], [-1])) * node["Y"]]


LAYER_NORM = Operator(
    name="LayerNorm",
    summary="ONNX's LayerNormalization of the last axis.",
    inputs=_data("X") + _ports("scale") + _ports("B", optional=True),
    outputs=_data("Y"),
    attributes=(_EPSILON,),
    shape_rule=lambda node: _shapes(node, "X")[:1],
    reference_rule=reference.layer_norm,
    error_rule=reference.layer_norm_error,
    lowering_rule=_lower_layer_norm,
    domain=INTERNAL_DOMAIN,
    traits=Trait.NORMALIZES,
)

LAYER_NORM_GRAD = Operator(
    name="LayerNormGrad",
    summary="The gradient of LayerNorm, plus a residual Z. It takes the statistics anew.",
    inputs=_data("dY", "X") + _ports("scale") + _data("Z", optional=True),
    outputs=_data("dX") + _ports("dscale", "dB", optional=True),
    attributes=(_EPSILON,),
    shape_rule=_layer_norm_gradient_shapes,
    reference_rule=reference.layer_norm_gradient,
    error_rule=reference.layer_norm_gradient_error,
    lowering_rule=_lower_layer_norm_gradient,
    domain=INTERNAL_DOMAIN,
    traits=Trait.NORMALIZES,
)

ROW_SOFTMAX = Operator(
    name="RowSoftmax",
    summary="ONNX's Softmax of the last axis. Results below the normal floats may become zero.",
    inputs=_ports("X"),
    outputs=_ports("Y"),
    attributes=(),
    shape_rule=lambda node: _shapes(node, "X")[:1],
    reference_rule=reference.softmax,
    error_rule=reference.softmax_error,
    lowering_rule=lambda op, node: [op("Softmax", node["X"], axis=-1)],
    domain=INTERNAL_DOMAIN,
)

ROW_SOFTMAX_GRAD = Operator(
    name="RowSoftmaxGrad",
    summary="The gradient of RowSoftmax, from its result.",
    inputs=_ports("dY", "Y"),
    outputs=_ports("dX"),
    attributes=(),
    shape_rule=lambda node: _shapes(node, "Y")[:1],
    reference_rule=reference.softmax_gradient,
    error_rule=reference.softmax_gradient_error,
    lowering_rule=_lower_softmax_gradient,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (LAYER_NORM, LAYER_NORM_GRAD, ROW_SOFTMAX, ROW_SOFTMAX_GRAD)
