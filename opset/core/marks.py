"""Marks the float nodes that stand for a quantised model's rounding. See docs/quantization.md."""

import onnx_ir as ir

_KEY = "ortgrad.quantizer"
_STRAIGHT_THROUGH = "straight through"


def mark_quantizer(node: ir.Node, *, straight_through: bool = False) -> None:
    node.metadata_props[_KEY] = _STRAIGHT_THROUGH if straight_through else "part"


def is_quantizer(node: ir.Node | None) -> bool:
    """Whether the node helps to round its first input. Its other inputs describe the grid."""
    return node is not None and _KEY in node.metadata_props


def is_straight_through(node: ir.Node) -> bool:
    """Whether the node is a Round whose gradient is taken to be that of the identity."""
    return node.metadata_props.get(_KEY) == _STRAIGHT_THROUGH
