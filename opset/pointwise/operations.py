"""The one table of the operations that a program can hold."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import FLOAT32, Array

# The domain of a step: one operation, or a Cast, as a node of its own. Steps read any type, and
# exist only between the passes.
STEP = "ai.ortgrad.step"


@dataclasses.dataclass(frozen=True)
class Operation:
    arity: int
    # Computes the operation on float64 arrays.
    reference: Callable[..., Array]
    # Any device, or stock ORT, is within this many units in the last place of `rounds_to`.
    ulps: float = 0
    rounds_to: ir.DataType = FLOAT32
    # How many of the first operands ONNX wants as booleans, and whether it returns one.
    conditions: int = 0
    is_test: bool = False


def _test(arity: int, reference: Callable[..., Array], conditions: int = 0) -> Operation:
    return Operation(arity, reference, conditions=conditions, is_test=True)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


# All but the last two are the ONNX operators of these names. Min, Max and Sign pass NaN on.
OPERATIONS = {
    "Add": Operation(2, np.add, 0.5),
    "Sub": Operation(2, np.subtract, 0.5),
    "Mul": Operation(2, np.multiply, 0.5),
    "Div": Operation(2, np.divide, 0.5),
    "Neg": Operation(1, np.negative),
    "Abs": Operation(1, np.abs),
    "Sign": Operation(1, np.sign),
    "Min": Operation(2, np.minimum),
    "Max": Operation(2, np.maximum),
    "Floor": Operation(1, np.floor),
    "Ceil": Operation(1, np.ceil),
    "Round": Operation(1, np.rint),
    "Sqrt": Operation(1, np.sqrt, 0.5),
    "Reciprocal": Operation(1, np.reciprocal, 0.5),
    "Exp": Operation(1, np.exp, 2),
    "Log": Operation(1, np.log, 2),
    "Tanh": Operation(1, np.tanh, 8),
    "Sigmoid": Operation(1, _sigmoid, 6),
    "Erf": Operation(1, np.vectorize(math.erf, otypes=[np.float64]), 4),
    "Pow": Operation(2, np.power, 4),
    "Equal": _test(2, np.equal),
    "Less": _test(2, np.less),
    "LessOrEqual": _test(2, np.less_equal),
    "Greater": _test(2, np.greater),
    "GreaterOrEqual": _test(2, np.greater_equal),
    "And": _test(2, np.logical_and, conditions=2),
    "Or": _test(2, np.logical_or, conditions=2),
    "Xor": _test(2, np.logical_xor, conditions=2),
    "Not": _test(1, np.logical_not, conditions=1),
    "IsNaN": _test(1, np.isnan),
    "IsInf": _test(1, np.isinf),
    "Where": Operation(3, np.where, conditions=1),
    # These cast to the narrow type and back. As everywhere, the reference does not round.
    "ToBFloat16": Operation(1, np.positive, 0.5, ir.DataType.BFLOAT16),
    "ToFloat16": Operation(1, np.positive, 0.5, ir.DataType.FLOAT16),
}
