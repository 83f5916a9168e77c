"""Computes what a node's outputs should be, and how far a correct runtime may stray from that."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator, NoReference, is_float_array
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.table import describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.tools.validate.replay.bounds import bound_for
from ortgrad.tools.validate.replay.decisions import outcomes
from ortgrad.tools.validate.replay.rewrites import Rewrites


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Holds a tensor's reference value, and a bound on the error of each element."""

    value: Array
    error: Array | None = None  # None if the value is exact.
    activation: bool = False  # Whether its values depend on the data that the model is fed.
    unbounded: str | None = None  # Why nothing is known of its error, if that is so.

    @property
    def is_float(self) -> bool:
        return isinstance(self.value, np.ndarray) and is_float(self.value.dtype)


def estimate_node(
    evaluator: Evaluator,
    node: ir.Node,
    inputs: Sequence[Estimate | None],
    rewrites: Rewrites,
    observed: Observed | None = None,
) -> list[Estimate]:
    """Estimates a node's outputs before they are rounded to their type. Raises NoReference.

    Where several results are right, as at a tie, it takes the one that was `observed`.
    """
    given = [item for item in inputs if item is not None]
    activation = record_of(node).reads != 0 and any(i.activation for i in given)
    values = [None if item is None else _working_value(node, item) for item in inputs]

    def run(arrays: Sequence[Array | None]) -> Sequence[Array]:
        return evaluator.run_node(node, list(arrays))

    try:
        evaluation = Evaluation.of(node, evaluator.opset, values, run)
        bound = bound_for(node, evaluator.opset)
        if reason := _why_unbounded(node, evaluation, inputs, bound):
            return [Estimate(value, None, activation, reason) for value in evaluation.outputs]
        errors = _input_errors(node, evaluation, inputs, bound)
        found = outcomes(node, bound, evaluation, errors, observed)
        if (more := rewrites.error(node, evaluation)) is not None:
            value, error = found[0].value, found[0].error
            found[0] = Outcome(value, more if error is None else error + more)
    except (IndexError, ValueError) as error:  # A faulty node upstream may have given any shape.
        raise NoReference(f"its inputs do not fit: {error}") from error
    return [Estimate(each.value, each.error, activation) for each in found]


def _working_value(node: ir.Node, item: Estimate) -> Array:
    """Returns an input as the reference takes it, with float activations in float64.

    Our own operators get theirs unchanged, because their references widen by themselves, and read
    the type T from the data.
    """
    keep = operator_of(node) is not None or not (item.is_float and item.activation)
    return item.value if keep else widen(item.value)


def _why_unbounded(
    node: ir.Node, evaluation: Evaluation, inputs: Sequence[Estimate | None], bound: Bound | None
) -> str | None:
    """Returns why the node's outputs have no error bound, or None if they have one.

    Without a bound they can still be held to their shape and to being finite. Raises NoReference if
    not even that is known.
    """
    if record_of(node).reads == 0:
        return None
    given = [item for item in inputs if item is not None]
    reason = next((item.unbounded for item in given if item.unbounded), None)
    uncertain = reason is not None or any(item.error is not None for item in given)
    floats = any(map(is_float_array, evaluation.outputs))
    if floats and bound is None:
        reason = reason or f"{describe(node)} has no error bound"
    elif floats and bound is not None and bound.spread is None and uncertain:
        reason = reason or f"{describe(node)} needs its inputs to be recorded"
    if reason and uncertain and (has_trait(node, Trait.SIZED_BY_VALUES) or not floats):
        raise NoReference(reason)
    return reason


def _input_errors(
    node: ir.Node, evaluation: Evaluation, inputs: Sequence[Estimate | None], bound: Bound | None
) -> Errors:
    """Returns the errors of the inputs that count.

    Sizes that are computed from constants and shapes have none, since all runtimes round alike.
    """
    if record_of(node).reads == 0:
        return {}
    given = {index: item for index, item in enumerate(inputs) if item is not None}
    errors = {index: item.error for index, item in given.items() if item.error is not None}
    decides = bound is not None and bound.decide and not has_trait(node, Trait.CASTS)
    if decides or any(map(is_float_array, evaluation.outputs)):
        return errors
    if not any(item.activation for item in given.values()):
        return {index: error for index, error in errors.items() if not given[index].is_float}
    exact = has_trait(node, Trait.COMPARES | Trait.INSPECTS) or (bound and not bound.arithmetic)
    if not exact and any(item.is_float for item in given.values()):
        raise NoReference(f"{describe(node)} decides by float arithmetic that has no bound")
    return errors
