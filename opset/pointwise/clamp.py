"""The clamp that ends a fused operator, and its gradient. Relu is `lowest=0`.

An absent bound is no bound, and NaN passes through. The gradient passes only where the clamp's
output lies strictly inside each bound that is present.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.operator import Attribute, Attributes

ATTRIBUTES = tuple(Attribute(name, ir.AttributeType.FLOAT) for name in ("lowest", "highest"))


def check(attributes: Attributes) -> None:
    lowest, highest = attributes["lowest"], attributes["highest"]
    ordered = lowest is None or highest is None or lowest <= highest
    require(ordered, f"lowest must be at most highest, but {lowest} exceeds {highest}")


def reference(attributes: Attributes, value: Array) -> Array:
    if attributes["lowest"] is not None:
        value = np.maximum(value, attributes["lowest"])
    if attributes["highest"] is not None:
        value = np.minimum(value, attributes["highest"])
    return value


def gradient_reference(attributes: Attributes, dy: Array, y: Array) -> Array:
    dy, y = widen(dy), widen(y)
    if attributes["lowest"] is not None:
        dy = np.where(y > attributes["lowest"], dy, 0)
    if attributes["highest"] is not None:
        dy = np.where(y < attributes["highest"], dy, 0)
    return dy


def lower(op: Builder, attributes: Attributes, value: ir.Value) -> ir.Value:
    """Clamp a float32 value. Clip would turn an infinity on its open side into a finite number."""
    for name, beyond in (("lowest", "Less"), ("highest", "Greater")):
        if (bound := attributes[name]) is not None:
            value = op("Where", op(beyond, value, bound), bound, value)
    return value


def lower_gradient(op: Builder, attributes: Attributes, dy: ir.Value, y: ir.Value) -> ir.Value:
    """The gated dY, in float32."""
    dy = op.cast(dy)
    for name, within in (("lowest", "Greater"), ("highest", "Less")):
        if (bound := attributes[name]) is not None:
            dy = op("Where", op(within, op.cast(y), bound), dy, 0.0)
    return dy
