"""The circular and hyperbolic functions, and their inverses. Tanh is among the activations."""

from collections.abc import Callable

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.record import Record

_LIBRARY = bounds.library()


def _function(
    name: str, slope: Callable[[Builder, ir.Value], ir.Value], bound: Bound = _LIBRARY
) -> Record:
    """Returns the record of a function that our programs lack, given its derivative."""
    return Record(
        name, Trait.ELEMENTWISE, gradient=lambda op, node, dy: [dy * slope(op, node.x)], bound=bound
    )


def _one_less_square(x: ir.Value) -> ir.Value:
    """Returns 1 - x² as a product, which keeps its digits where x is close to ±1."""
    return (1.0 - x) * (1.0 + x)


def _tan_slope(op: Builder, x: ir.Value) -> ir.Value:
    tangent = op("Tan", x)
    return tangent * tangent + 1.0


RECORDS = (
    _function("Sin", lambda op, x: op("Cos", x)),
    _function("Cos", lambda op, x: -op("Sin", x)),
    # An error in the reduced argument is magnified by the slope.
    _function("Tan", _tan_slope, bounds.library(lambda x, y: 1 + y * y)),
    _function("Asin", lambda op, x: 1.0 / op("Sqrt", _one_less_square(x))),
    _function("Acos", lambda op, x: -1.0 / op("Sqrt", _one_less_square(x))),
    _function("Atan", lambda op, x: 1.0 / (x * x + 1.0)),
    _function("Sinh", lambda op, x: op("Cosh", x)),
    _function("Cosh", lambda op, x: op("Sinh", x)),
    _function("Asinh", lambda op, x: 1.0 / op("Sqrt", x * x + 1.0)),
    _function("Acosh", lambda op, x: 1.0 / op("Sqrt", -_one_less_square(x))),
    _function("Atanh", lambda op, x: 1.0 / _one_less_square(x)),
)
