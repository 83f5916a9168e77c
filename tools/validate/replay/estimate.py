"""Computes what a node's outputs should be, and how far a correct runtime may stray from that."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator, NoReference
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.table import attributes_of, describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.tools.validate.replay.bounds import bound_for
from ortgrad.tools.validate.replay.decisions import doubt
from ortgrad.tools.validate.replay.rewrites import Rewrites


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Holds a tensor's reference value, and a bound on the error of each element."""

    value: Array
    error: Array | None = None  # None if the value is exact.
    activation: bool = False  # Whether its values depend on the model's float inputs.
    unbounded: str | None = None  # Why nothing is known of its error, if that is so.

    @property
    def is_float(self) -> bool:
        return isinstance(self.value, np.ndarray) and is_float(self.value.dtype)


def estimate_node(
    evaluator: Evaluator,
    node: ir.Node,
    inputs: Sequence[Estimate | None],
    rewrites: Rewrites,
) -> list[Estimate]:
    """Estimates a node's outputs before they are rounded to their type. Raises NoReference."""
    given = [item for item in inputs if item is not None]
    activation = record_of(node).reads != 0 and any(i.activation for i in given)
    values = [None if item is None else _working_value(node, item) for item in inputs]

    def run(arrays: Sequence[Array | None]) -> Sequence[Array]:
        return evaluator.run_node(node, list(arrays))

    try:
        evaluation = Evaluation(attributes_of(node), values, run(values), run)
        bound = bound_for(node, evaluator.opset)
        if reason := _why_unbounded(node, evaluation, inputs, bound):
            return [Estimate(value, None, activation, reason) for value in evaluation.outputs]
        errors = _errors(node, evaluation, inputs, activation, bound)
        if (more := rewrites.error(node, evaluation)) is not None:
            errors[0] = more if errors[0] is None else errors[0] + more
    except (IndexError, ValueError) as error:  # A faulty node upstream may have given any shape.
        raise NoReference(f"its inputs do not fit: {error}") from error
    return [
        Estimate(value, error, activation)
        for value, error in zip(evaluation.outputs, errors, strict=True)
    ]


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
    floats = any(
        isinstance(each, np.ndarray) and is_float(each.dtype) for each in evaluation.outputs
    )
    if floats and bound is None:
        reason = reason or f"{describe(node)} has no error bound"
    elif floats and bound is not None and bound.spread is None and uncertain:
        reason = reason or f"{describe(node)} needs its inputs to be recorded"
    if reason and uncertain and (has_trait(node, Trait.SIZED_BY_VALUES) or not floats):
        raise NoReference(reason)
    return reason


def _errors(
    node: ir.Node,
    evaluation: Evaluation,
    inputs: Sequence[Estimate | None],
    activation: bool,
    bound: Bound | None,
) -> list[Array | None]:
    """Bounds each output's error: the node's own arithmetic, plus what its inputs' errors cause."""
    uncertain = {
        index: item.error
        for index, item in enumerate(inputs)
        if item is not None and item.error is not None and record_of(node).reads != 0
    }
    floats = [
        isinstance(array, np.ndarray) and is_float(array.dtype) for array in evaluation.outputs
    ]
    if not any(floats):
        if uncertain and activation and has_trait(node, Trait.COMPARES | Trait.LOGICAL):
            return [doubt(node, evaluation, uncertain)]
        if uncertain and activation:
            raise NoReference(f"{describe(node)} decides by values that were not recorded")
        if (
            activation
            and not has_trait(node, Trait.CASTS | Trait.COMPARES | Trait.INSPECTS)
            and any(i and i.is_float for i in inputs)
        ):
            raise NoReference(f"{describe(node)} decides by float arithmetic that has no bound")
        return [None] * len(floats)

    assert bound is not None
    parts = [] if bound.arithmetic is None else [bound.arithmetic(evaluation)]
    if uncertain and bound.spread is not None:
        parts.append(bound.spread(evaluation, uncertain))
    return [
        sum((part[index] for part in parts), np.zeros(())) if parts and is_real else None
        for index, is_real in enumerate(floats)
    ]
