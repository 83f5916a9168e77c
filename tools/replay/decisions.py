"""Decisions on values that were not recorded. The error of a boolean is 1 where it is in doubt."""

import numpy as np

from ortgrad.opset.numerics import Array
from ortgrad.tools.replay.step import Errors, Step

COMPARES = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
DECIDES = (*COMPARES, "And", "Not", "Or", "Xor")


def doubt(op_type: str, step: Step, errors: Errors) -> Array | None:
    """None if every element is certain."""
    margin = sum(errors.values(), np.zeros(step.outputs[0].shape))
    found = margin != 0
    if op_type in COMPARES:
        found &= ~(np.abs(np.subtract(step.input(0), step.input(1), dtype=np.float64)) > margin)
    return np.asarray(found, np.float64) if found.any() else None


def where_spread(step: Step, errors: Errors) -> list[Array]:
    """Where the condition is in doubt, the result may be the other operand, with its error."""
    condition, yes, no = map(step.input, range(3))
    unsure, yes_error, no_error = (errors.get(index, np.zeros(())) for index in range(3))
    either = np.abs(np.subtract(yes, no, dtype=np.float64)) + yes_error + no_error
    either = np.where(np.isnan(either), np.inf, either)
    return [np.where(unsure != 0, either, np.where(condition, yes_error, no_error))]
