"""FusedTranspose: a Transpose by `perm`, and a Cast to the one type in `types`.

`perm` exchanges the last two groups of adjacent axes, as a change between channels-first and
channels-last does.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import DATA_TYPES, widen
from ortgrad.opset.core.operator import (
    INTERNAL_DOMAIN,
    Attribute,
    Attributes,
    Operands,
    Operator,
    Port,
    Role,
)
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape, show


def exchanges_two_groups(order: Sequence[int]) -> bool:
    first = next((place for place, axis in enumerate(order) if place != axis), len(order))
    middle = order[first] if first < len(order) else first
    axes = list(range(len(order)))
    return first < middle < len(order) and list(order) == (
        axes[:first] + axes[middle:] + axes[first:middle]
    )


def _order(attributes: Attributes) -> list[int]:
    order = list(attributes["perm"])
    require(
        exchanges_two_groups(order), f"perm {show(order)} must exchange the last two groups of axes"
    )
    return order


def _shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    order, x, types = _order(node.attributes), node["X"], node.attributes["types"]
    require(len(types) == 1 and types[0] in DATA_TYPES, "types must be one float type")
    expect_shape("X", x, (None,) * len(order))
    return [tuple(x.shape[axis] if x.shape else None for axis in order)]


def _lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    return [op.transpose(op.cast(node["X"]), _order(node.attributes))]


FUSED_TRANSPOSE = Operator(
    name="FusedTranspose",
    summary="Transposes a batch of matrices, and rounds them to another type.",
    inputs=(Port("X", Role.DATA),),
    outputs=(Port("Y", Role.RESULT),),
    attributes=tuple(
        Attribute(name, ir.AttributeType.INTS, least=0, required=True) for name in ("perm", "types")
    ),
    shape_rule=_shapes,
    reference_rule=lambda node: [widen(node["X"]).transpose(_order(node.attributes))],
    error_rule=lambda node: [np.zeros(())],
    lowering_rule=_lower,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (FUSED_TRANSPOSE,)
