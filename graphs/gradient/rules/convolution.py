"""A convolution and its transpose. Each is the data gradient of the other."""

from typing import Any

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule
from ortgrad.opset.errors import require
from ortgrad.opset.operator import DOMAIN


def _geometry(node: Forward) -> dict[str, Any]:
    return node.attributes | {"domain": DOMAIN}


def _weight_gradients(op: Emitter, node: Forward, dy: ir.Value, x: ir.Value) -> list[ir.Value]:
    attributes = _geometry(node)
    if "kernel_shape" not in attributes:
        sizes = op.sizes(node.input(1))
        kernel = sizes[1:-1] if attributes.get("channels_last") else sizes[2:]
        static = all(isinstance(size, int) for size in kernel)
        require(static, "the gradient of its filter needs kernel_shape or a static filter size")
        attributes["kernel_shape"] = kernel
    return op.several(2, "ConvWgrad", dy, x, **attributes)


def _channel_sums(op: Emitter, node: Forward, dy: ir.Value) -> ir.Value:
    axes = list(range(op.rank(node.y)))
    del axes[-1 if node.attributes.get("channels_last") else 1]
    return op.sum(dy, axes, keepdims=0)


def _forward(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    dx = op("ConvDgrad", dy, node.input(1), op.shape(node.x), **_geometry(node))
    if node.wanted[1]:
        return [dx, *_weight_gradients(op, node, dy, node.x)][: len(node.inputs)]
    return [dx, None, _channel_sums(op, node, dy) if any(node.wanted[2:]) else None]


def _transposed(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [
        op("ConvFprop", dy, node.input(1), **_geometry(node)),
        _weight_gradients(op, node, node.x, dy)[0] if node.wanted[1] else None,
        None,
        _channel_sums(op, node, dy) if any(node.wanted[3:]) else None,
    ]


RULES: dict[str, Rule] = {"ConvDgrad": _transposed, "ConvFprop": _forward}
