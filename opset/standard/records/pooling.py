"""Pooling over windows."""

import functools
import math
from typing import Any

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pool import lowering as pool_lowering
from ortgrad.opset.pool.operators import POOL, POOL_GRAD
from ortgrad.opset.pool.problem import window_axes
from ortgrad.opset.standard import bounds, shape_rules
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import if_accepted
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference import pooling


def _attributes(node: Node, kind: str) -> dict[str, Any]:
    given = node.pick(*(attribute.name for attribute in POOL.attributes))
    return dict(((k, value) for k, value in given.items() if value not in ("", (), [])), kind=kind)


def _fast(kind: str, op: Builder, node: Node) -> ir.Value:
    return if_accepted(op, POOL, node.inputs, _attributes(node, kind))


def _gradient(
    kind: str, op: GradientBuilder, node: Node, dy: ir.Value, *indices: None
) -> Gradients:
    attributes = _attributes(node, kind)
    operands = POOL_GRAD.bind(attributes, [dy, node.x])
    # PoolGrad has no kernel for SAME padding that may be negative.
    if any(axis.may_crop for axis in window_axes(operands.attributes)):
        return pool_lowering.gradient(op, operands)
    # A pool may give another type than it reads, but PoolGrad takes one type for both.
    if node.x.dtype is not None and op.known(dy).dtype != node.x.dtype:
        dy = op.cast(dy, node.x.dtype)
    return [op("PoolGrad", dy, node.x, domain=INTERNAL_DOMAIN, **attributes)]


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
    Record(
        "LpPool", Trait.POOLS | Trait.WINDOWED, shape_rule=shape_rules.pool, reference=pooling.norm
    ),
    Record(
        "MaxPool",
        Trait.POOLS | Trait.WINDOWED | Trait.SELECTS,
        shape_rule=shape_rules.pool,
        gradient=functools.partial(_gradient, "max"),
        fast=functools.partial(_fast, "max"),
        reference=pooling.largest,
        example={"kernel_shape": [2, 2]},
    ),
)
