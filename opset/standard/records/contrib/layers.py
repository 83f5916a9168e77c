"""Convolutions and matrix products, with what ORT has fused into them."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.records.contrib import legacy
from ortgrad.opset.standard.records.contrib.parts import channels_first, channels_last, fused, plus
from ortgrad.opset.standard.reference.contrib import layers
from ortgrad.opset.standard.reference.contrib.activations import activation_of

_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_CONVOLVES = Trait.CONTRACTS | Trait.WINDOWED
_MULTIPLIES = Trait.CONTRACTS | Trait.FAST_IN_ORT
_FILTER = {1: "weight", 2: "bias"}
_FACTORS = {0: "weight", 1: "weight"}


def _activated(op: Builder, node: Node, y: ir.Value) -> ir.Value:
    if (activation := activation_of(node.attributes)) is None:
        raise Declined(f"its activation {node['activation']!r} is unknown, or lacks a parameter")
    name, parameters = activation
    match name:
        case "":
            return y
        case "Clip":
            return op("Clip", y, *parameters.values())
        case "Silu":
            return op("Swish", y)
        case "ScaledTanh":
            return legacy.scaled(op, "Tanh", y, **parameters)
        case "ParametricSoftplus":
            return legacy.scaled(op, "Softplus", y, **parameters)
    return op(name, y, **parameters)


def convolved(op: Builder, node: Node, x: ir.Value, w: ir.Value, z: ir.Value | None) -> ir.Value:
    """Convolves, adds the residual Z, and then applies the node's activation."""
    return _activated(op, node, plus(op("Conv", x, w, node.optional(2), **node.pick(*_WINDOW)), z))


def _nhwc_fused_conv(op: Builder, node: Node) -> ir.Value:
    """Only the data is channels-last here, and not the filter."""
    z = node.optional(3)
    x, z = channels_first(op, node.x), z and channels_first(op, z)
    return channels_last(op, convolved(op, node, x, node.input(1), z))


def _nhwc_conv(op: Builder, node: Node) -> ir.Value:
    x, w = channels_first(op, node.x), channels_first(op, node.input(1))
    return channels_last(op, convolved(op, node, x, w, None))


def _gemm(op: Builder, node: Node) -> ir.Value:
    y = op("Gemm", *node.inputs, **node.pick("alpha", "beta", "transA", "transB"))
    return _activated(op, node, y)


def _factor(op: Builder, node: Node, index: int) -> ir.Value:
    """`transBatch` moves the first axis to the rows, and `trans` then swaps rows and columns."""
    value, port = node.input(index), "AB"[index]
    moves, swaps = node[f"transBatch{port}"], node[f"trans{port}"]
    if not (moves or swaps) or op.rank(value) == 1:
        return value
    axes = list(range(op.rank(value)))
    if moves:
        decline_if(len(axes) < 3, f"{port} has no batch to transpose")
        axes.insert(-1, axes.pop(0))
    if swaps:
        axes.append(axes.pop(-2))
    return op.transpose(value, axes)


def _matmul(op: Builder, node: Node) -> ir.Value:
    y = op("MatMul", _factor(op, node, 0), _factor(op, node, 1))
    return y if node["alpha"] == 1 else y * node["alpha"]


def _matmul_gelu(op: Builder, node: Node) -> ir.Value:
    y = plus(op("MatMul", node.x, node.input(1)), node.optional(2))
    return op("Gelu", y, approximate="tanh")


RECORDS = (
    fused(
        "FusedConv",
        _CONVOLVES,
        parameters=_FILTER | {3: "bias"},
        shape_rule=shape_rules.conv,
        decomposition=lambda op, node: convolved(op, node, node.x, node.input(1), node.optional(3)),
        reference=layers.conv,
    ),
    fused(
        "NhwcConv",
        _CONVOLVES,
        parameters=_FILTER,
        decomposition=_nhwc_conv,
        reference=layers.nhwc_conv,
    ),
    fused(
        "NhwcFusedConv",
        _CONVOLVES,
        parameters=_FILTER,
        decomposition=_nhwc_fused_conv,
        reference=layers.nhwc_fused_conv,
    ),
    fused(
        "FusedGemm",
        _MULTIPLIES,
        parameters=_FACTORS | {2: "bias"},
        decomposition=_gemm,
        reference=layers.gemm,
    ),
    *(
        fused(
            name, _MULTIPLIES, parameters=_FACTORS, decomposition=_matmul, reference=layers.matmul
        )
        for name in ("FusedMatMul", "TransposeMatMul")  # The second is its earlier name.
    ),
    fused(
        "GemmFastGelu",
        _MULTIPLIES,
        parameters=_FACTORS | {2: "bias"},
        decomposition=_matmul_gelu,
        reference=layers.matmul_gelu,
    ),
)
