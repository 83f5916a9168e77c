"""ORT's activations and sums, most of which add a bias first."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.records.contrib.parts import fixed_size, fused, plus
from ortgrad.opset.standard.reference.contrib import activations

_FIRST_OPSET_WITH_TRAINING_MODE = 12


def _split_gelu(op: Builder, node: Node) -> ir.Value:
    """The second half of the last axis gates the first, as in GEGLU."""
    half = fixed_size(op, node.input(1), 0) // 2
    values, gates = op.several(2, "Split", node.x + node.input(1), [half, half], axis=-1)
    return values * op("Gelu", gates)


def _bias_softmax(op: Builder, node: Node) -> ir.Value:
    """A row spans `axis` and all the axes after it."""
    scores, rank = node.x + node.input(1), op.rank(node.x)
    if node["axis"] in (-1, rank - 1):
        return op("Softmax", scores, axis=-1)
    rows = op("Flatten", scores, axis=node["axis"] % rank)
    return op("Reshape", op("Softmax", rows, axis=-1), op.shape(scores))


def _bias_dropout(op: Builder, node: Node) -> list[ir.Value]:
    decline_if(node.opset < _FIRST_OPSET_WITH_TRAINING_MODE, "its opset is too old")
    settings = node.optional(3), node.optional(4)
    kept, mask = op.several(2, "Dropout", node.x + node.input(1), *settings, **node.pick("seed"))
    return [plus(kept, node.optional(2)), mask]


RECORDS = (
    fused(
        "Gelu",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: op("Gelu", node.x),
        reference=activations.gelu,
    ),
    fused(
        "BiasGelu",
        Trait.ELEMENTWISE,
        parameters={1: "bias"},
        decomposition=lambda op, node: op("Gelu", node.x + node.input(1)),
        reference=activations.gelu,
    ),
    fused(
        "FastGelu",
        Trait.ELEMENTWISE,
        parameters={1: "bias"},
        decomposition=lambda op, node: op("Gelu", plus(*node.inputs), approximate="tanh"),
        reference=activations.fast_gelu,
    ),
    fused(
        "QuickGelu",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: op("Swish", node.x, alpha=node["alpha"]),
        reference=activations.quick_gelu,
    ),
    fused(
        "BiasAdd",
        Trait.ELEMENTWISE,
        parameters={1: "bias", 2: "bias"},
        decomposition=lambda op, node: plus(*node.operands()),
        reference=lambda call: [call.x + call.input(1) + call.input(2)],
    ),
    fused(
        "BiasSplitGelu",
        parameters={1: "bias"},
        decomposition=_split_gelu,
        reference=activations.split_gelu,
    ),
    fused(
        "BiasSoftmax",
        parameters={1: "bias"},
        shape_rule=shape_rules.like_input,
        decomposition=_bias_softmax,
        reference=activations.bias_softmax,
    ),
    fused(
        "BiasDropout",
        parameters={1: "bias", 2: "bias"},
        data=3,
        decomposition=_bias_dropout,
        reference=activations.bias_dropout,
    ),
)
