"""GatherRows: Y = X[rows] + Z, in each example of a batch.

One example of X has the shape `x_shape`, and the examples follow each other along the first axis.
So do those of Y, which have the shape `y_shape`. Both are cut into rows of one length, such that an
example of Y has as many as `rows`. That lists the row of X for each, or -1 for a row of zeros.
"""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape, show
from ortgrad.opset.core.sizes import Integer


def _shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, y, given = node.attributes["x_shape"], node.attributes["y_shape"], node["X"].shape
    first = given[0] if given else None
    expect_shape("X", node["X"], (None, *x[1:]))
    require(not isinstance(first, int) or first % x[0] == 0, f"X must be examples of {show(x)}")
    expect_shape("rows", node["rows"], (None,))
    if (rows := node["rows"].shape) and isinstance(count := rows[0], int):
        fits = (
            count > 0 and math.prod(y) % count == 0 and math.prod(x) % (math.prod(y) // count) == 0
        )
        require(fits, f"{count} rows do not cut {show(x)} and {show(y)} into rows of one length")
    shape = (first // x[0] * y[0] if isinstance(first, Integer) else None, *y[1:])
    expect_shape("Z", node.get("Z"), shape)
    return [shape]


def _reference(node: Operands[Array]) -> list[Array]:
    x_shape, y_shape, rows = node.attributes["x_shape"], node.attributes["y_shape"], node["rows"]
    examples, width = len(node["X"]) // x_shape[0], math.prod(y_shape) // len(rows)
    x = widen(node["X"]).reshape(examples, math.prod(x_shape) // width, width)
    require(
        -1 <= rows.min() <= rows.max() < x.shape[1],
        f"rows must lie between -1 and {x.shape[1] - 1}",
    )
    y = np.where(rows[:, None] < 0, 0, x[:, rows]).reshape(examples * y_shape[0], *y_shape[1:])
    return [y + widen(node["Z"]) if "Z" in node.inputs else y]


def _error(node: Operands[Array]) -> list[Array]:
    return [UNIT_ROUNDOFF * np.abs(_reference(node)[0]) if "Z" in node.inputs else np.zeros(())]


def _lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    """Gives each example a last row of zeros, which is the one that -1 names."""
    x_shape, y_shape = node.attributes["x_shape"], node.attributes["y_shape"]
    width = op.value([math.prod(y_shape)]) / op("Shape", node["rows"])
    cut = op.concat([-1], op.value([math.prod(x_shape)]) / width, width)
    padded = op("Pad", op("Reshape", op.cast(node["X"]), cut), [0, 0, 0, 0, 1, 0])
    y = op("Reshape", op("Gather", padded, node["rows"], axis=1), [-1, *y_shape[1:]])
    return [y + op.cast(node["Z"]) if "Z" in node.inputs else y]


GATHER_ROWS = Operator(
    name="GatherRows",
    summary="Copies the rows of each example to other places, and adds a residual Z.",
    inputs=(Port("X", Role.DATA), Port("rows", Role.INT64), Port("Z", Role.DATA, optional=True)),
    outputs=(Port("Y", Role.DATA),),
    attributes=tuple(
        Attribute(name, ir.AttributeType.INTS, least=1, required=True)
        for name in ("x_shape", "y_shape")
    ),
    shape_rule=_shapes,
    reference_rule=_reference,
    error_rule=_error,
    lowering_rule=_lower,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (GATHER_ROWS,)
