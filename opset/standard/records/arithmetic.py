"""Arithmetic and elementary functions, element by element."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.marks import is_straight_through
from ortgrad.opset.core.numerics import FLOAT32, UNIT_ROUNDOFF, Array, is_float, widen
from ortgrad.opset.core.operator import READABLE_TYPES
from ortgrad.opset.core.sums import roundoff_along
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.program import RESULT_TYPES
from ortgrad.opset.standard import bounds, folds, shape_rules, ties
from ortgrad.opset.standard.bounds import EXACT, Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import as_step, require_float32
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import activations

_BOOL = ir.DataType.BOOL


def _zero_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return []


def _round_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [dy] if is_straight_through(node.source) else []


def _sum_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [op.sum_to(dy, value) for value in node.operands()]


def _sub_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [op.sum_to(dy, node.x), -op.sum_to(dy, node.input(1))]


def _mul_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    a, b = node.x, node.input(1)
    return [op.sum_to(dy * b, a), op.sum_to(dy * a, b)]


def _div_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    divisor = node.input(1)
    share = dy / divisor
    return [op.sum_to(share, node.x), -op.sum_to(share * node.y, divisor)]


def _pow_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Differentiates both inputs. As in PyTorch, a zero exponent or base gives zero, not NaN."""
    base, exponent = node.x, op.cast(node.input(1), op.float_type)
    fixed = op.contents(node.input(1))
    if fixed is not None and fixed.ndim == 0 and fixed != 0:
        power = float(fixed)
        slope = (base if power == 2 else op("Pow", base, power - 1)) * power
    else:
        lowered = op("Where", op("Equal", exponent, 0.0), 0.0, exponent - 1.0)
        slope = op("Pow", base, lowered) * exponent
    logarithm = op("Log", op("Where", op("Equal", base, 0.0), 1.0, op.cast(base, op.float_type)))
    dexponent = op.sum_to(dy * node.y * logarithm, node.input(1))
    return [op.sum_to(dy * slope, base), dexponent]


def _extreme_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Shares dY among the inputs that win. It finds them anew, since Y may have been rounded."""
    best = op(node.source.op_type, *node.operands())
    wins = [op("Equal", value, best) for value in node.operands()]
    counts = [op("Where", win, 1.0, 0.0) for win in wins]
    share = dy / functools.reduce(operator.add, counts)
    return [
        op.sum_to(op("Where", win, share, 0.0), value)
        for win, value in zip(wins, node.operands(), strict=True)
    ]


def _where_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    chosen = op.sum_to(op("Where", node.x, dy, 0.0), node.input(1))
    return [None, chosen, op.sum_to(op("Where", node.x, 0.0, dy), node.input(2))]


def _cast_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Passes dY on, and casts it only to or from float64.

    Rounding to a narrow type is left to the backward pass, which knows whether X is a weight.
    """
    if ir.DataType.DOUBLE not in (node.x.dtype, node.y.dtype):
        return [dy]
    return [op.cast(dy, node.x.dtype or op.float_type)]


def _as_steps(name: str) -> Callable[[Builder, Node], ir.Value]:
    """Returns the fast form that combines any number of inputs with one operation."""

    def fast(op: Builder, node: Node) -> ir.Value:
        require_float32(node.inputs)
        return functools.reduce(functools.partial(op.step, name), node.operands())

    return fast


def _fast_pow(op: Builder, node: Node) -> ir.Value:
    exponent = op.contents(node.input(1))
    if node.x.dtype == FLOAT32 and exponent is not None and exponent.size == 1 and exponent == 2:
        decline_if(op.sizes(node.x) != op.sizes(node.y), "its exponent adds axes")
        return op.step("Mul", node.x, node.x)
    return as_step(op, node)


def _fast_cast(op: Builder, node: Node) -> ir.Value:
    x, dtype = node.x, node.y.dtype
    decline_if(x.dtype not in READABLE_TYPES or dtype not in RESULT_TYPES, "programs lack its type")
    if dtype == _BOOL:
        return op.step("Not", op.step("Equal", x, 0.0))
    return op.step("Cast", x, dtype=dtype)


def _sum_error(node: Evaluation) -> list[Array]:
    terms = np.stack(np.broadcast_arrays(*node.operands()))
    return [roundoff_along(terms, 0, extra=2) * bounds.sizes(node)]


def _where_spread(node: Evaluation, errors: Errors) -> list[Array]:
    """Takes the chosen operand's error. If the condition is in doubt, it allows for either one."""
    condition, yes, no = map(node.input, range(3))
    unsure, yes_error, no_error = (errors.get(index, np.zeros(())) for index in range(3))
    either = np.abs(np.subtract(yes, no, dtype=np.float64)) + yes_error + no_error
    either = np.where(np.isnan(either), np.inf, either)
    return [np.where(unsure != 0, either, np.where(condition, yes_error, no_error))]


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()


def _power_size(x: Array, y: Array) -> Array:
    """An error in the logarithm behind a power grows with that logarithm."""
    return np.asarray(np.abs(y * np.log(np.where(y == 0, 1, np.abs(y)))))


def _decide_power(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """A float exponent makes a real power, which is truncated. A whole one must come out exact."""
    decline_if(any(each.any() for each in errors.values()), "its operands are in doubt")
    if not is_float(node.input(1).dtype):
        return [Outcome(node.outputs[0])]
    real, dtype = widen(node.x) ** widen(node.input(1)), node.outputs[0].dtype
    margin = bounds.LIBRARY_ERROR * (np.abs(real) + _power_size(node.x, real))
    margin = np.where((real == np.trunc(real)) & (np.abs(real) < 1 / UNIT_ROUNDOFF), 0, margin)
    return [ties.stepped(lambda each: each.astype(dtype), real, margin, observed.get(0))]


def _decide_cast(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """ONNX does not say what becomes of a float that lies outside the range of the integers.

    Nor does it say how one is rounded. All runtimes truncate, except that ORT takes the nearest
    integer for the types of fewer than 8 bits.
    """
    x, y, got = widen(node.x), node.outputs[0], observed.get(0)
    error = bounds.of_data(node, errors)[0] if errors else None
    limits = ml_dtypes.iinfo(y.dtype)
    other = np.copysign(np.floor(np.abs(x) + 0.5), x) if limits.bits < 8 else np.trunc(x)
    free = ~((other >= float(limits.min)) & (other < float(limits.max) + 1))
    if got is None or got.shape != y.shape:
        steps = np.where(free, float(limits.max - limits.min), np.abs(other - np.trunc(x)))
        return [Outcome(y, steps if error is None else steps + error)]
    free |= widen(got) == other if limits.bits < 8 else False
    return [Outcome(np.where(free, got.astype(y.dtype), y), error)]


def _cast_bound(node: Node) -> Bound:
    truncates = _is_integer(node.y) and node.x.dtype and node.x.dtype.is_floating_point()
    return Bound(decide=_decide_cast) if truncates else EXACT


_CAST = Bound(by_node=_cast_bound)
_POWER, _INTEGER_POWER = bounds.library(_power_size), Bound(decide=_decide_power)

# An operation that is flat between its jumps.
_stepwise = kind(
    Trait.ELEMENTWISE | Trait.STEPWISE, gradient=_zero_gradient, fast=as_step, bound=EXACT
)
# An operation that rounds once.
_basic = kind(Trait.ELEMENTWISE | Trait.CORRECTLY_ROUNDED, fast=as_step, bound=bounds.rounds(1))
# Any other operation of our programs.
_operation = kind(Trait.ELEMENTWISE, fast=as_step)
# The largest or the smallest of any number of inputs.
_extreme = kind(Trait.ELEMENTWISE | Trait.SELECTS, gradient=_extreme_gradient)

RECORDS = (
    _basic("Add", fold=folds.ADD, gradient=_sum_gradient),
    _basic("Sub", fold=folds.SUB, gradient=_sub_gradient),
    _basic("Mul", Trait.SCALES, fold=folds.MUL, gradient=_mul_gradient),
    _operation(
        "Div", Trait.SCALES, pole=1, fold=folds.DIV, gradient=_div_gradient, bound=bounds.rounds(2)
    ),
    Record(
        "Sum",
        Trait.ELEMENTWISE | Trait.SUMS,
        gradient=_sum_gradient,
        fast=_as_steps("Add"),
        bound=Bound(_sum_error),
    ),
    Record(
        "Mean",
        Trait.ELEMENTWISE,
        decomposition=lambda op, node: op("Sum", *node.inputs) / float(len(node.inputs)),
        reference=lambda call: [np.mean(np.broadcast_arrays(*call.operands()), 0)],
    ),
    _operation(
        "Sqrt",
        fold=folds.SQRT,
        gradient=lambda op, node, dy: [dy / (node.y * 2.0)],
        bound=bounds.rounds(2),
    ),
    _operation(
        "Erf",
        gradient=lambda op, node, dy: [
            dy * (op("Exp", node.x * node.x * -1.0) * (2 / math.sqrt(math.pi)))
        ],
        reference=activations.erf,
        bound=bounds.library(),
    ),
    _stepwise("Ceil", fold=folds.CEIL),
    _stepwise("Floor", fold=folds.FLOOR),
    dataclasses.replace(_stepwise("Round"), gradient=_round_gradient),
    _stepwise("Sign"),
    _operation("Abs", Trait.SELECTS, gradient=lambda op, node, dy: [dy * op("Sign", node.x)]),
    _operation("Neg", Trait.SELECTS, fold=folds.NEG, gradient=lambda op, node, dy: [-dy]),
    _extreme("Max", fold=folds.MAX, fast=_as_steps("Max")),
    _extreme("Min", fold=folds.MIN, fast=_as_steps("Min")),
    _operation(
        "Where",
        Trait.SELECTS,
        fold=folds.WHERE,
        gradient=_where_gradient,
        bound=Bound(None, _where_spread),
    ),
    _operation(
        "Exp",
        Trait.STAYS_WIDE,
        gradient=lambda op, node, dy: [dy * node.y],
        bound=bounds.EXP,
    ),
    _operation(
        "Log", Trait.STAYS_WIDE, gradient=lambda op, node, dy: [dy / node.x], bound=bounds.library()
    ),
    Record(
        "Pow",
        Trait.ELEMENTWISE | Trait.STAYS_WIDE,
        pole=0,
        gradient=_pow_gradient,
        fast=_fast_pow,
        bound=Bound(by_node=lambda node: _INTEGER_POWER if _is_integer(node.y) else _POWER),
    ),
    _operation(
        "Reciprocal",
        Trait.STAYS_WIDE,
        pole=0,
        gradient=lambda op, node, dy: [dy * -(node.y * node.y)],
        bound=bounds.rounds(2),
    ),
    _operation("Equal", Trait.COMPARES, fold=folds.EQUAL),
    _operation("Greater", Trait.COMPARES, fold=folds.GREATER),
    _operation("GreaterOrEqual", Trait.COMPARES),
    _operation("Less", Trait.COMPARES, fold=folds.LESS),
    _operation("LessOrEqual", Trait.COMPARES),
    _operation("And", Trait.LOGICAL),
    _operation("Or", Trait.LOGICAL),
    _operation("Xor", Trait.LOGICAL),
    _operation("Not", Trait.LOGICAL, fold=folds.NOT),
    _operation("IsInf", Trait.INSPECTS),
    _operation("IsNaN", Trait.INSPECTS),
    Record(
        "Cast",
        Trait.CASTS | Trait.ELEMENTWISE,
        fold=folds.cast,
        gradient=_cast_gradient,
        fast=_fast_cast,
        bound=_CAST,
        example={"to": ir.DataType.FLOAT},
    ),
    Record(
        "CastLike",
        Trait.CASTS,
        data=1,
        reads=1,
        shape_rule=shape_rules.like_input,
        fold=folds.cast,
        gradient=_cast_gradient,
        bound=_CAST,
    ),
)
