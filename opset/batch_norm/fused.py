"""FusedBatchNorm and FusedBatchNormGrad: BatchNormMixed, then a residual and a clamp."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED, BATCH_NORM_MIXED_GRAD
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Item, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise import clamp


def _without(node: Operands[Item], port: str) -> Operands[Item]:
    inputs = {name: item for name, item in node.inputs.items() if name != port}
    return dataclasses.replace(node, inputs=inputs)


def _with_dy(node: Operands[Item], dy: Item) -> Operands[Item]:
    return dataclasses.replace(node, inputs={**node.inputs, "dY": dy})


def _forward_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    clamp.check(node.attributes)
    expect_shape("Z", node.get("Z"), node["X"].shape)
    return list(BATCH_NORM_MIXED.shape_rule(_without(node, "Z")))


def _gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    clamp.check(node.attributes)
    bounded = any(node.attributes[bound.name] is not None for bound in clamp.ATTRIBUTES)
    require("Y" in node.inputs or not bounded, "the gradient of a clamp needs Y")
    expect_shape("Y", node.get("Y"), node["X"].shape)
    return [*BATCH_NORM_MIXED_GRAD.shape_rule(_without(node, "Y")), node["X"].shape]


def _unclamped(node: Operands[Array]) -> list[Array]:
    y, *statistics = BATCH_NORM_MIXED.reference_rule(node)
    return [y + widen(node["Z"]) if "Z" in node.inputs else y, *statistics]


def _forward(node: Operands[Array]) -> list[Array]:
    y, *statistics = _unclamped(node)
    return [clamp.reference(node.attributes, y), *statistics]


def _forward_error(node: Operands[Array]) -> list[Array]:
    """The residual costs one more rounding, and a clamp never widens an error."""
    error, *others = BATCH_NORM_MIXED.error_rule(node)
    if "Z" in node.inputs:
        error = error + UNIT_ROUNDOFF * (np.abs(_unclamped(node)[0]) + error)
    return [error, *others]


def _gated(node: Operands[Array]) -> Operands[Array]:
    if "Y" not in node.inputs:
        return node
    return _with_dy(node, clamp.gradient_reference(node.attributes, node["dY"], node["Y"]))


def _gradient(node: Operands[Array]) -> list[Array]:
    node = _gated(node)
    return [*BATCH_NORM_MIXED_GRAD.reference_rule(node), widen(node["dY"])]


def _gradient_error(node: Operands[Array]) -> list[Array]:
    return [*BATCH_NORM_MIXED_GRAD.error_rule(_gated(node)), np.zeros(())]


def _lower_forward(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    y, *statistics = BATCH_NORM_MIXED.lowering_rule(op, node)
    if "Z" in node.inputs:
        y = y + op.cast(node["Z"])
    return [clamp.lower(op, node.attributes, y), *statistics]


def _lower_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    dy = op.cast(node["dY"])
    if "Y" in node.inputs:
        dy = clamp.lower_gradient(op, node.attributes, dy, node["Y"])
    return [*BATCH_NORM_MIXED_GRAD.lowering_rule(op, _with_dy(node, dy)), dy]


FUSED_BATCH_NORM = Operator(
    name="FusedBatchNorm",
    summary="BatchNormMixed, plus an optional residual, clamped.",
    inputs=(*BATCH_NORM_MIXED.inputs, Port("Z", Role.DATA, optional=True)),
    outputs=BATCH_NORM_MIXED.outputs,
    attributes=(*BATCH_NORM_MIXED.attributes, *clamp.ATTRIBUTES),
    shape_rule=_forward_shapes,
    reference_rule=_forward,
    error_rule=_forward_error,
    lowering_rule=_lower_forward,
    domain=INTERNAL_DOMAIN,
    traits=Trait.NORMALIZES,
)

FUSED_BATCH_NORM_GRAD = Operator(
    name="FusedBatchNormGrad",
    summary="The gradient of FusedBatchNorm. Its output Y tells where the clamp let values pass.",
    inputs=(*BATCH_NORM_MIXED_GRAD.inputs, Port("Y", Role.DATA, optional=True)),
    outputs=(*BATCH_NORM_MIXED_GRAD.outputs, Port("dZ", Role.DATA, optional=True)),
    attributes=(*BATCH_NORM_MIXED_GRAD.attributes, *clamp.ATTRIBUTES),
    shape_rule=_gradient_shapes,
    reference_rule=_gradient,
    error_rule=_gradient_error,
    lowering_rule=_lower_gradient,
    domain=INTERNAL_DOMAIN,
    traits=Trait.NORMALIZES,
)

OPERATORS = (FUSED_BATCH_NORM, FUSED_BATCH_NORM_GRAD)
