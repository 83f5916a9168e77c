"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule
from ortgrad.opset.numerics import NARROW_TYPES

_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
_GELU_CUBIC = 0.044715


def _times(slope: Callable[[Emitter, Forward], ir.Value]) -> Rule:
    return lambda op, node, dy: [dy * slope(op, node)]


def _over(inverse_slope: Callable[[Emitter, Forward], ir.Value]) -> Rule:
    return lambda op, node, dy: [dy / inverse_slope(op, node)]


def _square(op: Emitter, x: ir.Value) -> ir.Value:
    return x * x


def _between(op: Emitter, x: ir.Value, low: ir.Value | float, high: ir.Value | float) -> ir.Value:
    return op("And", op("Greater", x, low), op("Less", x, high))


def _bell(op: Emitter, x: ir.Value, spread: float) -> ir.Value:
    return op("Exp", _square(op, x) * -spread)


def _flat(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return []


def _relu(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    """It asks the output, so that the input need not be kept."""
    return [op("Where", op("Greater", node.y, 0.0), dy, 0.0)]


def _clip(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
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


def _survives_rounding(op: Emitter, bound: ir.Value) -> bool:
    value = op.analysis.constant(bound)
    return value is not None and all(
        abs(number) <= 2**15 and float(dtype.numpy().type(number)) == number
        for number in value.astype(float).ravel()
        for dtype in NARROW_TYPES
    )


def _leaky_relu(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    alpha = node.attributes.get("alpha", 0.01)
    positive = op("Greater", node.y if alpha >= 0 else node.x, 0.0)
    return [op("Where", positive, dy, dy * alpha)]


def _prelu(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    slope, positive = node.input(1), op("Greater", node.x, 0.0)
    dslope = op.sum_to(op("Where", positive, 0.0, dy * node.x), slope)
    return [op("Where", positive, dy, dy * slope), dslope]


def _thresholded_relu(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op("Where", op("Greater", node.x, node.attributes.get("alpha", 1.0)), dy, 0.0)]


def _hard_sigmoid(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    alpha, beta = node.attributes.get("alpha", 0.2), node.attributes.get("beta", 0.5)
    line = node.x * alpha + beta
    return [op("Where", _between(op, line, 0.0, 1.0), dy * alpha, 0.0)]


def _hard_swish(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    curved = dy * (node.x / 3.0 + 0.5)
    lower = op("Where", op("Greater", node.x, -3.0), curved, 0.0)
    return [op("Where", op("Less", node.x, 3.0), lower, dy)]


def _exponential_unit(op: Emitter, x: ir.Value, left: float, right: float, rate: float) -> ir.Value:
    """The slope `left · exp(rate · x)` below zero, and `right` above."""
    decay = op("Exp", op("Min", x, 0.0) * rate)
    return op("Where", op("Greater", x, 0.0), right, decay * left)


def _elu_slope(op: Emitter, node: Forward) -> ir.Value:
    return _exponential_unit(op, node.x, node.attributes.get("alpha", 1.0), 1.0, 1.0)


def _selu_slope(op: Emitter, node: Forward) -> ir.Value:
    gamma = node.attributes.get("gamma", _SELU_GAMMA)
    left = gamma * node.attributes.get("alpha", _SELU_ALPHA)
    return _exponential_unit(op, node.x, left, gamma, 1.0)


def _celu_slope(op: Emitter, node: Forward) -> ir.Value:
    return _exponential_unit(op, node.x, 1.0, 1.0, 1 / node.attributes.get("alpha", 1.0))


def _gelu_slope(op: Emitter, node: Forward) -> ir.Value:
    x = node.x
    if node.attributes.get("approximate") == "tanh":
        gain, square = math.sqrt(2 / math.pi), _square(op, x)
        gate = op("Tanh", x * (square * (gain * _GELU_CUBIC) + gain))
        inner = square * (3 * gain * _GELU_CUBIC) + gain
        rise = (1.0 - _square(op, gate)) * inner
    else:
        gate = op("Erf", x * math.sqrt(0.5))
        rise = _bell(op, x, 0.5) * math.sqrt(2 / math.pi)
    return (gate + 1.0 + x * rise) * 0.5


def _mish_slope(op: Emitter, node: Forward) -> ir.Value:
    gate = op("Tanh", op("Softplus", node.x))
    rise = (1.0 - _square(op, gate)) * op("Sigmoid", node.x)
    return gate + node.x * rise


def _swish_slope(op: Emitter, node: Forward) -> ir.Value:
    scaled = node.x * node.attributes.get("alpha", 1.0)
    gate = op("Sigmoid", scaled)
    return gate * (scaled * (1.0 - gate) + 1.0)


def _dropout(op: Emitter, node: Forward, dy: ir.Value, *mask: None) -> Gradients:
    training = node.optional(2)
    if training is None or op.integers(training) == [0]:
        return [dy]
    ratio = node.optional(1)
    kept = dy / (1.0 - op.cast(ratio, op.float_type) if ratio else 0.5)
    dx = op("Where", node.outputs[1], kept, 0.0)
    return [dx if op.integers(training) else op("Where", training, dx, dy)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Ceil", "Floor", "Round", "Sign"), _flat),
    "Abs": _times(lambda op, node: op("Sign", node.x)),
    "Atan": _over(lambda op, node: _square(op, node.x) + 1.0),
    "Celu": _times(_celu_slope),
    "Clip": _clip,
    "Cos": _times(lambda op, node: -op("Sin", node.x)),
    "Dropout": _dropout,
    "Elu": _times(_elu_slope),
    "Erf": _times(lambda op, node: _bell(op, node.x, 1.0) * (2 / math.sqrt(math.pi))),
    "Exp": _times(lambda op, node: node.y),
    "Gelu": _times(_gelu_slope),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "LeakyRelu": _leaky_relu,
    "Log": _over(lambda op, node: node.x),
    "Mish": _times(_mish_slope),
    "Neg": lambda op, node, dy: [-dy],
    "PRelu": _prelu,
    "Reciprocal": _times(lambda op, node: -_square(op, node.y)),
    "Relu": _relu,
    "Selu": _times(_selu_slope),
    "Sigmoid": _times(lambda op, node: node.y * (1.0 - node.y)),
    "Sin": _times(lambda op, node: op("Cos", node.x)),
    "Softplus": _times(lambda op, node: op("Sigmoid", node.x)),
    "Softsign": _over(lambda op, node: _square(op, op("Abs", node.x) + 1.0)),
    "Sqrt": _over(lambda op, node: node.y * 2.0),
    "Swish": _times(_swish_slope),
    "Tanh": _times(lambda op, node: 1.0 - _square(op, node.y)),
    "ThresholdedRelu": _thresholded_relu,
}
