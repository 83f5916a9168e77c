"""Turns a public operator into the internal one that extends it."""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import set_attributes
from ortgrad.opset.operator import Operator
from ortgrad.opset.table import INTERNAL_OPERATORS, operator_of


def fused_form(node: ir.Node | None) -> Operator | None:
    if node is None or operator_of(node) is None:
        return None
    name = node.op_type.removeprefix("Fused").replace("Mixed", "")
    return INTERNAL_OPERATORS.get(f"Fused{name}")


def make_fused(node: ir.Node) -> None:
    """Turns the node into its fused form, if it has one. It computes the same afterwards."""
    operator = fused_form(node)
    if operator is None or operator is operator_of(node):
        return
    node.domain, node.op_type = operator.domain, operator.name
    if any(attribute.name == "filter_channels_last" for attribute in operator.attributes):
        set_attributes(node, filter_channels_last=node.attributes.get_int("channels_last", 0))


def port_index(operator: Operator, name: str) -> int | None:
    return next((i for i, port in enumerate(operator.inputs) if port.name == name), None)
