"""Pooling over windows."""

import functools
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import FLUSHED, Array, widen
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pool import lowering as pool_lowering
from ortgrad.opset.pool.operators import POOL, POOL_GRAD
from ortgrad.opset.pool.problem import window_axes
from ortgrad.opset.standard import bounds, shape_rules
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import if_accepted
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import pooling


def _attributes(node: Node, how: str) -> dict[str, Any]:
    given = node.pick(*(attribute.name for attribute in POOL.attributes))
    return dict(((k, value) for k, value in given.items() if value not in ("", (), [])), kind=how)


def _fast(how: str, op: Builder, node: Node) -> ir.Value:
    return if_accepted(op, POOL, node.inputs, _attributes(node, how))


def _gradient(how: str, op: GradientBuilder, node: Node, dy: ir.Value, *indices: None) -> Gradients:
    attributes = _attributes(node, how)
    operands = POOL_GRAD.bind(attributes, [dy, node.x])
    # PoolGrad has no kernel for SAME padding that may be negative.
    if any(axis.may_crop for axis in window_axes(operands.attributes)):
        return pool_lowering.gradient(op, operands)
    # A pool may give another type than it reads, but PoolGrad takes one type for both.
    if node.x.dtype is not None and op.known(dy).dtype != node.x.dtype:
        dy = op.cast(dy, node.x.dtype)
    return [op("PoolGrad", dy, node.x, domain=INTERNAL_DOMAIN, **attributes)]


def _max_gradient(op: GradientBuilder, node: Node, dy: ir.Value, *indices: None) -> Gradients:
    if node.x.dtype != ir.DataType.DOUBLE:
        return _gradient("max", op, node, dy)
    # PoolGrad has no kernel for float64.
    by_rows: dict[str, Any] = {**node.attributes, "storage_order": 0}
    _, winners = op.several(2, "MaxPool", node.x, **by_rows)
    flat = [op("Reshape", each, [-1]) for each in (op.expand_like(0.0, node.x), winners, dy)]
    return [op.reshape_like(op("ScatterElements", *flat, reduction="add"), node.x)]


def _norm_slopes(op: GradientBuilder, node: Node, dy: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the factors of dY (|x| / y)ᵖ⁻¹ sign(x) that belong to an output and to an input.

    As in PyTorch, a norm of zero passes no gradient.
    """
    if (power := float(node["p"] - 1)) == 0:
        return dy, op("Sign", node.x)
    y, size = (
        each if power == 1 else op("Pow", each, power) for each in (node.y, op("Abs", node.x))
    )
    return op("Where", op("Equal", y, 0.0), 0.0, dy / y), op("Sign", node.x) * size


def _norm_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Takes the sum over a window as its mean, times the number of its cells that are in X."""
    share, slope = _norm_slopes(op, node, dy)
    ones = op("Expand", 1.0, op.concat([1, 1], op.shape(node.x, range(2, op.rank(node.x)))))
    counts = op("LpPool", ones, **node.attributes | {"p": 1})
    (sums,) = _gradient("average", op, node, share * counts)
    return [slope * sums]


def _global_norm_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    share, slope = _norm_slopes(op, node, dy)
    return [share * slope]


def _norm_error(node: Evaluation) -> list[Array]:
    """Bounds the p-th root of a sum of powers. The root divides the sum's relative error by p.

    A power that is computed from a logarithm is off in proportion to that, and the terms that
    matter have about the logarithm of their sum. Terms that underflow are lost.
    """
    y, p = widen(node.outputs[0]), node["p"]
    terms = math.prod(node.attributes.get("kernel_shape", node.x.shape[2:]))
    logarithm = np.abs(np.log(np.where(y == 0, 1, y))) + math.log(max(terms, 1)) / p

    def total(values: Array) -> Array:  # The operator adds up sizes, so they are shifted.
        roots = (widen(values) + 1) ** (1 / p), np.ones(values.shape)
        shifted, shift = (node.run_with({0: each})[0] ** p for each in roots)
        return np.asarray(shifted - shift)

    relative = roundoff_of_sums(np.abs(node.x) ** p, terms, total) / p
    relative = relative + 2 * bounds.LIBRARY_ERROR * (1 + logarithm)
    return [relative * y + (terms * FLUSHED) ** (1 / p)]


def _norm_spread(node: Evaluation, errors: Errors) -> list[Array]:
    """A norm moves by at most the norm of its input's error."""
    return list(node.run_with({0: np.broadcast_to(errors[0], node.x.shape)}))


def _max_outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """Y is exact. An index is right if its cell is in the window, and may hold the maximum."""
    y = Outcome(node.outputs[0], bounds.by_corners(node, errors)[0] if errors else None)
    if node.call.outputs == 1:
        return [y]
    expected, seen = node.outputs[1], observed.get(1)
    if seen is None or seen.shape != expected.shape:
        return [y, Outcome(expected, np.array(node.x.size) if errors else None)]
    right = pooling.may_be_largest(node.call, seen, errors.get(0, np.zeros(())))
    return [y, Outcome(np.where(right, seen, expected))]


_norm = kind(Trait.POOLS, bound=Bound(_norm_error, _norm_spread))

RECORDS = (
    Record(
        "AveragePool",
        Trait.POOLS | Trait.WINDOWED,
        shape_rule=shape_rules.pool,
        gradient=functools.partial(_gradient, "average"),
        fast=functools.partial(_fast, "average"),
        reference=pooling.average,
        bound=bounds.sums(lambda node: math.prod(node.attributes["kernel_shape"]), mean=True),
        example={"kernel_shape": [2, 2]},
    ),
    _norm(
        "GlobalLpPool", Trait.REDUCES, gradient=_global_norm_gradient, reference=pooling.global_norm
    ),
    _norm(
        "LpPool",
        Trait.WINDOWED,
        shape_rule=shape_rules.pool,
        gradient=_norm_gradient,
        reference=pooling.norm,
        example={"kernel_shape": [2, 2]},
    ),
    Record(
        "MaxPool",
        Trait.POOLS | Trait.WINDOWED | Trait.SELECTS,
        shape_rule=shape_rules.pool,
        gradient=_max_gradient,
        fast=functools.partial(_fast, "max"),
        reference=pooling.largest,
        bound=Bound(decide=_max_outcome),
        example={"kernel_shape": [2, 2]},
    ),
)
