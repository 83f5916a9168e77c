"""Activation functions, and Dropout."""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import NARROW_TYPES
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, mixing, shape_rules
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import as_step
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference import activations

_GELU_CUBIC = 0.044715
_GELU_GAIN = math.sqrt(2 / math.pi)
# This bounds x times a factor between 0 and 1, whose own error is relative to 1.
_GATED = bounds.library(lambda x, y: np.abs(x))


def _relu_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Masks dY by the output, so that the input need not be kept."""
    return [op("Where", op("Greater", node.y, 0.0), dy, 0.0)]


def _clip(op: Builder, node: Node) -> ir.Value:
    y, limits = node.x, [value for value in node.inputs[1:] if value]
    decline_if(any(set(op.sizes(each)) - {1} for each in limits), "a bound is not one number")
    decline_if(any(op.rank(each) > op.rank(y) for each in limits), "a bound adds axes")
    for index, (name, op_type) in enumerate((("min", "Max"), ("max", "Min")), 1):
        if (bound := node.optional(index) or node.attributes.get(name)) is not None:
            y = op(op_type, y, bound)
    return y


def _clip_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    low, high = node.optional(1), node.optional(2)
    # An output that was rounded to bf16 equals its bound only if bf16 can hold that.
    exact = all(bound is None or _survives_rounding(op, bound) for bound in (low, high))
    probe = node.y if exact else node.x
    above, below = low and op("Greater", probe, low), high and op("Less", probe, high)
    inside = op("And", above, below) if above and below else above or below
    parts: list[ir.Value | None] = [op("Where", inside, dy, 0.0) if inside else dy, None, None]
    if low and above:
        held = op("Where", op("Less", low, high), dy, 0.0) if high else dy
        parts[1] = op.sum_to(op("Where", above, 0.0, held), low)
    if high and below:
        under = op("And", below, op("Less", low, high)) if low else below
        parts[2] = op.sum_to(op("Where", under, 0.0, dy), high)
    return parts


def _survives_rounding(op: GradientBuilder, bound: ir.Value) -> bool:
    value = op.contents(bound)
    return value is not None and all(
        abs(number) <= 2**15 and float(dtype.numpy().type(number)) == number
        for number in value.astype(float).ravel()
        for dtype in NARROW_TYPES
    )


def _leaky_relu(op: Builder, node: Node) -> ir.Value:
    return op("Where", op("Less", node.x, 0.0), node.x * node["alpha"], node.x)


def _leaky_relu_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    alpha = node["alpha"]
    positive = op("Greater", node.y if alpha >= 0 else node.x, 0.0)
    return [op("Where", positive, dy, dy * alpha)]


def _prelu(op: Builder, node: Node) -> ir.Value:
    return op("Where", op("Greater", node.x, 0.0), node.x, node.x * node.input(1))


def _thresholded_relu(op: Builder, node: Node) -> ir.Value:
    return op("Where", op("Greater", node.x, node["alpha"]), node.x, 0.0)


def _shrink(op: Builder, node: Node) -> ir.Value:
    x, limit, bias = node.x, node["lambd"], node["bias"]
    above = op("Where", op("Greater", x, limit), x - bias, 0.0)
    return op("Where", op("Less", x, -limit), x + bias, above)


def _elu(op: Builder, node: Node) -> ir.Value:
    """Decomposes Elu. Exp gets no positive input, whose overflow would make the gradient NaN."""
    positive = op("Greater", node.x, 0.0)
    below = (op("Exp", op("Where", positive, 0.0, node.x)) - 1.0) * node["alpha"]
    return op("Where", positive, node.x, below)


def _selu(op: Builder, node: Node) -> ir.Value:
    return op("Elu", node.x, alpha=node["alpha"]) * node["gamma"]


def _celu(op: Builder, node: Node) -> ir.Value:
    positive, alpha = op("Greater", node.x, 0.0), node["alpha"]
    below = (op("Exp", op("Where", positive, 0.0, node.x) / alpha) - 1.0) * alpha
    return op("Where", positive, node.x, below)


def _hard_sigmoid(op: Builder, node: Node) -> ir.Value:
    return op("Min", op("Max", node.x * node["alpha"] + node["beta"], 0.0), 1.0)


def _hard_sigmoid_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    line = node.x * node["alpha"] + node["beta"]
    inside = op("And", op("Greater", line, 0.0), op("Less", line, 1.0))
    return [op("Where", inside, dy * node["alpha"], 0.0)]


def _hard_swish_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    curved = dy * (node.x / 3.0 + 0.5)
    lower = op("Where", op("Greater", node.x, -3.0), curved, 0.0)
    return [op("Where", op("Less", node.x, 3.0), lower, dy)]


def _softplus(op: Builder, node: Node) -> ir.Value:
    """Computes max(x, 0) + log(1 + t), where t is exp(-|x|).

    What the rounding of 1 + t loses is added back, so that a small result keeps its digits.
    """
    tail = op("Exp", -op("Abs", node.x))
    total = tail + 1.0
    lost = (tail - (total - 1.0)) / total
    return op("Max", node.x, 0.0) + (op("Log", total) + lost)


def _softsign_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Divides dY by (1 + |x|)², since the terms of the quotient rule would cancel for a large x."""
    divisor = op("Abs", node.x) + 1.0
    return [dy / (divisor * divisor)]


def _gelu_gate(op: Builder, node: Node) -> ir.Value:
    x = node.x
    decline_if(node["approximate"] not in ("none", "tanh"), "its approximation is unknown")
    if node["approximate"] == "tanh":
        return op("Tanh", x * (x * x * (_GELU_GAIN * _GELU_CUBIC) + _GELU_GAIN))
    return op("Erf", x * math.sqrt(0.5))


def _gelu_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    x, gate = node.x, _gelu_gate(op, node)
    if node["approximate"] == "tanh":
        rise = (1.0 - gate * gate) * (x * x * (3 * _GELU_GAIN * _GELU_CUBIC) + _GELU_GAIN)
    else:
        rise = op("Exp", x * x * -0.5) * _GELU_GAIN
    return [dy * ((gate + 1.0 + x * rise) * 0.5)]


def _dropout_gradient(op: GradientBuilder, node: Node, dy: ir.Value, *mask: None) -> Gradients:
    training = node.optional(2)
    if training is None or op.integers(training) == [0]:
        return [dy]
    ratio = node.optional(1)
    kept = dy / (1.0 - op.cast(ratio, op.float_type) if ratio else 0.5)
    dx = op("Where", node.outputs[1], kept, 0.0)
    return [dx if op.integers(training) else op("Where", training, dx, dy)]


RECORDS = (
    Record("Celu", Trait.ELEMENTWISE, decomposition=_celu),
    Record("Elu", Trait.ELEMENTWISE, decomposition=_elu, bound=bounds.library()),
    Record(
        "Gelu",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: node.x * 0.5 * (_gelu_gate(op, node) + 1.0),
        gradient=_gelu_gradient,
        reference=activations.gelu,
        bound=_GATED,
    ),
    Record(
        "HardSigmoid",
        Trait.ELEMENTWISE,
        decomposition=_hard_sigmoid,
        gradient=_hard_sigmoid_gradient,
        bound=bounds.library(),
    ),
    Record(
        "HardSwish",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: node.x * op("HardSigmoid", node.x, alpha=1 / 6),
        gradient=_hard_swish_gradient,
        bound=_GATED,
    ),
    Record(
        "LeakyRelu",
        Trait.ELEMENTWISE,
        decomposition=_leaky_relu,
        gradient=_leaky_relu_gradient,
        bound=bounds.rounds(1),
    ),
    Record(
        "Mish",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: node.x * op("Tanh", op("Softplus", node.x)),
        bound=_GATED,
    ),
    Record("Selu", Trait.ELEMENTWISE, decomposition=_selu, bound=bounds.library()),
    Record("Shrink", Trait.ELEMENTWISE, decomposition=_shrink, bound=bounds.rounds(1)),
    Record(
        "Sigmoid",
        Trait.ELEMENTWISE,
        loss="binary_cross_entropy",
        gradient=lambda op, node, dy: [dy * (node.y * (1.0 - node.y))],
        fast=as_step,
        bound=bounds.library(),
    ),
    Record(
        "Softplus",
        Trait.ELEMENTWISE,
        decomposition=_softplus,
        gradient=lambda op, node, dy: [dy * op("Sigmoid", node.x)],
        bound=bounds.library(),
    ),
    Record(
        "Softsign",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: node.x / (op("Abs", node.x) + 1.0),
        gradient=_softsign_gradient,
        reference=lambda call: [call.x / (1 + np.abs(call.x))],
        bound=bounds.library(lambda x, y: 0),
    ),
    Record(
        "Swish",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: node.x * op("Sigmoid", node.x * node["alpha"]),
        bound=_GATED,
    ),
    Record(
        "Tanh",
        Trait.ELEMENTWISE,
        gradient=lambda op, node, dy: [dy * (1.0 - node.y * node.y)],
        fast=as_step,
        bound=bounds.library(),
    ),
    Record(
        "Clip",
        Trait.ELEMENTWISE | Trait.SELECTS,
        decomposition=_clip,
        gradient=_clip_gradient,
        example={"min": ()},
    ),
    Record(
        "Relu",
        Trait.ELEMENTWISE | Trait.SELECTS,
        decomposition=lambda op, node: op("Max", node.x, 0.0),
        gradient=_relu_gradient,
    ),
    Record("ThresholdedRelu", Trait.ELEMENTWISE | Trait.SELECTS, decomposition=_thresholded_relu),
    Record(
        "PRelu",
        Trait.ELEMENTWISE,
        parameters={1: "slope"},
        shape_rule=shape_rules.like_input,
        decomposition=_prelu,
        bound=bounds.rounds(1),
    ),
    Record(
        "Dropout",
        Trait.RANDOM,
        data=1,
        mixes=mixing.nothing,
        gradient=_dropout_gradient,
        bound=Bound(bounds.rounds(3).arithmetic, bounds.of_data),
    ),
)
