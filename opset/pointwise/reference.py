"""Runs a program in float64, and bounds how far float32 may stray from that."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import Array, rounding_error, widen
from ortgrad.opset.pointwise.operations import OPERATIONS
from ortgrad.opset.pointwise.program import Program, Step


@dataclasses.dataclass(frozen=True)
class Bounded:
    """A float64 value, and how far its float32 twin may be from it."""

    value: Array
    error: Array

    def extremes(self) -> list[Array]:
        """Returns the ends of the range of values, and the value in it that is nearest to zero.

        Every operation is monotonic on each side of zero, so it strays most at one of these.
        """
        if not self.error.any():
            return [self.value]
        low, high = self.value - self.error, self.value + self.error
        return [low, high, np.clip(0, low, high)]

    def as_type(self, dtype: ir.DataType) -> "Bounded":
        """Converts it if `dtype` is boolean. `Operator.bounds` adds the rounding to a float."""
        return _propagate(lambda x: x != 0, [self]) if dtype == ir.DataType.BOOL else self


def as_type(value: Array, dtype: ir.DataType) -> Array:
    """Converts a result if `dtype` is boolean. A float stays in float64, and is not rounded."""
    return np.asarray(value != 0) if dtype == ir.DataType.BOOL else value


def run(program: Program, inputs: Mapping[int, Array], scalars: Array | None) -> list[Array]:
    """Returns a program's results in the broadcast shape, before they take their types."""
    values: list[Array] = []
    for step in program.steps:
        if step.operands:
            operands = (values[place] for place in step.operands)
            values.append(widen(OPERATIONS[step.op].reference(*operands)))
        else:
            values.append(_leaf(step, inputs, scalars))
    return [_broadcast(values[place], inputs).copy() for place in program.results]


def run_bounded(
    program: Program,
    inputs: Mapping[int, Array],
    scalars: Array | None,
    input_errors: Mapping[int, Array] | None = None,
) -> list[Bounded]:
    """Runs a program as `run` does, and carries an error bound along with each value."""
    values: list[Bounded] = []
    for step in program.steps:
        if step.operands:
            values.append(_apply(step.op, [values[place] for place in step.operands]))
        elif step.op == "Input" and input_errors:
            value = widen(inputs[step.literal])
            error = np.where(np.isfinite(value), input_errors[step.literal], 0)
            values.append(Bounded(value, error))
        else:
            value = _leaf(step, inputs, scalars)
            values.append(Bounded(value, _distance(value.astype(np.float32), value)))
    results = (values[place] for place in program.results)
    return [
        Bounded(_broadcast(each.value, inputs), _broadcast(each.error, inputs)) for each in results
    ]


def _leaf(step: Step, inputs: Mapping[int, Array], scalars: Array | None) -> Array:
    if step.op == "Input":
        return widen(inputs[step.literal])
    if step.op == "Scalar":
        assert scalars is not None
        return widen(scalars[step.literal])
    return np.array(step.value)


def _broadcast(value: Array, inputs: Mapping[int, Array]) -> Array:
    return np.broadcast_to(value, np.broadcast_shapes(*(each.shape for each in inputs.values())))


def _distance(first: Array, second: Array) -> Array:
    """Returns the absolute difference, or zero where that is NaN, as between equal infinities."""
    return widen(np.fmax(np.abs(widen(first) - second), 0))


def _propagate(function: Callable[..., Array], operands: Sequence[Bounded]) -> Bounded:
    """Applies a function, and bounds its error by trying all the extremes of its operands.

    So near a tie a test may go either way, and a Where may then take either branch.
    """
    value = widen(function(*(each.value for each in operands)))
    error = np.zeros(value.shape)
    for corner in itertools.product(*(each.extremes() for each in operands)):
        error = np.maximum(error, _distance(function(*corner), value))
    return Bounded(value, error)


def _apply(op: str, operands: Sequence[Bounded]) -> Bounded:
    operation = OPERATIONS[op]
    if op == "Equal":  # It is monotonic only in the difference, on either side of zero.
        first, second = operands
        gap = np.where(first.value == second.value, 0, first.value - second.value)
        return _propagate(np.logical_not, [Bounded(gap, widen(first.error + second.error))])
    result = _propagate(operation.reference, operands)
    if not operation.ulps:
        return result
    dtype, size = operation.rounds_to.numpy(), np.abs(result.value) + result.error
    error = result.error + 2 * operation.ulps * rounding_error(size, dtype)
    overflows = np.isfinite(result.value) & (size > float(ml_dtypes.finfo(dtype).max))
    return Bounded(result.value, np.where(overflows, np.inf, error))
