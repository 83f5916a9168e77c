"""Operators whose inputs broadcast."""

import functools

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule


def _sum(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op.sum_to(dy, value) for value in node.operands()]


def _mean(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return _sum(op, node, dy / float(len(node.inputs)))


def _sub(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op.sum_to(dy, node.x), -op.sum_to(dy, node.input(1))]


def _mul(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    a, b = node.x, node.input(1)
    return [op.sum_to(dy * b, a), op.sum_to(dy * a, b)]


def _div(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    divisor = node.input(1)
    share = dy / divisor
    return [op.sum_to(share, node.x), -op.sum_to(share * node.y, divisor)]


def _pow(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    """As in PyTorch, a zero exponent or base gives zero where the formula would give NaN."""
    base, exponent = node.x, op.cast(node.input(1), op.float_type)
    fixed = op.analysis.constant(node.input(1))
    if fixed is not None and fixed.ndim == 0 and fixed != 0:
        power = float(fixed)
        slope = (base if power == 2 else op("Pow", base, power - 1)) * power
    else:
        lowered = op("Where", op("Equal", exponent, 0.0), 0.0, exponent - 1.0)
        slope = op("Pow", base, lowered) * exponent
    logarithm = op("Log", op("Where", op("Equal", base, 0.0), 1.0, op.cast(base, op.float_type)))
    dexponent = op.sum_to(dy * node.y * logarithm, node.input(1))
    return [op.sum_to(dy * slope, base), dexponent]


def _extreme(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    """Inputs that tie share the gradient. The result is computed again: Y may have been rounded."""
    best = op(node.source.op_type, *node.operands())
    wins = [op("Equal", value, best) for value in node.operands()]
    counts = [op("Where", win, 1.0, 0.0) for win in wins]
    share = dy / functools.reduce(functools.partial(op, "Add"), counts)
    return [
        op.sum_to(op("Where", win, share, 0.0), value)
        for win, value in zip(wins, node.operands(), strict=True)
    ]


def _where(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    chosen = op.sum_to(op("Where", node.x, dy, 0.0), node.input(1))
    return [None, chosen, op.sum_to(op("Where", node.x, 0.0, dy), node.input(2))]


RULES: dict[str, Rule] = {
    "Add": _sum,
    "Div": _div,
    "Max": _extreme,
    "Mean": _mean,
    "Min": _extreme,
    "Mul": _mul,
    "Pow": _pow,
    "Sub": _sub,
    "Sum": _sum,
    "Where": _where,
}
