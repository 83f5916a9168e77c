"""The convolutions that a session runs: the public ones, then `+ Z`, then a clamp.

`filter_channels_last` gives the layout of W and dW apart from the data's, so that a network can
run channels-last on filters that stay as they were stored.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape
from ortgrad.opset.pointwise import clamp

_FILTER_LAYOUT = Attribute.flag("filter_channels_last")


def _move_channels(array: Array, from_last: bool, to_last: bool) -> Array:
    return np.moveaxis(array, -1 if from_last else 1, -1 if to_last else 1)


def _as_public(node: Operands[Array]) -> Operands[Array]:
    """The node without Z, and with its filter in the data's layout."""
    attributes, inputs = dict(node.attributes), dict(node.inputs)
    filter_last = attributes.pop(_FILTER_LAYOUT.name)
    inputs.pop("Z", None)
    if "W" in inputs:
        inputs["W"] = _move_channels(inputs["W"], filter_last, attributes["channels_last"])
    return Operands(attributes, inputs)


def _with_epilogue(public: Operator) -> Operator:
    def shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
        clamp.check(node.attributes)
        (shape,) = public.shape_rule(node)
        if shape is not None:
            expect_shape("Z", node.get("Z"), shape)
        return [shape]

    def before_clamp(node: Operands[Array]) -> Array:
        (total,) = public.reference_rule(_as_public(node))
        return total + widen(node["Z"]) if "Z" in node.inputs else total

    def reference(node: Operands[Array]) -> list[Array]:
        return [clamp.reference(node.attributes, before_clamp(node))]

    def errors(node: Operands[Array]) -> list[Array]:
        """Adding Z to the finished sum rounds once more. A clamp never widens an error."""
        (error,) = public.error_rule(_as_public(node))
        if "Z" in node.inputs:
            error = error + UNIT_ROUNDOFF * (np.abs(before_clamp(node)) + error)
        return [error]

    def lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
        (total,) = public.lowering_rule(op, node)
        if "Z" in node.inputs:
            total = total + op.cast(node["Z"])
        return [clamp.lower(op, node.attributes, total)]

    return dataclasses.replace(
        public,
        name=f"Fused{public.name}",
        domain=INTERNAL_DOMAIN,
        summary=f"{public.name} on a filter of either layout, plus Z, clamped.",
        inputs=(*public.inputs, Port("Z", Role.DATA, optional=True)),
        attributes=(*public.attributes, _FILTER_LAYOUT, *clamp.ATTRIBUTES),
        shape_rule=shapes,
        reference_rule=reference,
        error_rule=errors,
        lowering_rule=lower,
    )


def _in_filter_layout(node: Operands[Array], dw: Array, db: Array) -> list[Array]:
    layouts = node.attributes["channels_last"], node.attributes[_FILTER_LAYOUT.name]
    return [_move_channels(dw, *layouts), db]


def _weight_gradient(node: Operands[Array]) -> list[Array]:
    return _in_filter_layout(node, *CONV_WGRAD.reference_rule(_as_public(node)))


def _weight_gradient_error(node: Operands[Array]) -> list[Array]:
    return _in_filter_layout(node, *CONV_WGRAD.error_rule(_as_public(node)))


FUSED_CONV_FPROP = _with_epilogue(CONV_FPROP)
FUSED_CONV_DGRAD = _with_epilogue(CONV_DGRAD)
FUSED_CONV_WGRAD = dataclasses.replace(
    CONV_WGRAD,
    name="FusedConvWgrad",
    domain=INTERNAL_DOMAIN,
    summary="ConvWgrad, with dW in either layout.",
    attributes=(*CONV_WGRAD.attributes, _FILTER_LAYOUT),
    reference_rule=_weight_gradient,
    error_rule=_weight_gradient_error,
)

OPERATORS = (FUSED_CONV_FPROP, FUSED_CONV_DGRAD, FUSED_CONV_WGRAD)
