"""What a tensor should be, and how far a correct runtime may stray from that."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.evaluate import Evaluator, NoReference
from ortgrad.opset.numerics import Array, is_float, widen
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.opset.table import attributes_of, describe, has_trait, operator_of, record_of
from ortgrad.opset.traits import Trait
from ortgrad.tools.validate.replay.bounds import bound_for
from ortgrad.tools.validate.replay.decisions import doubt
from ortgrad.tools.validate.replay.rewrites import Rewrites


@dataclasses.dataclass(frozen=True)
class Estimate:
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
    """The outputs before they are rounded to their type. Raises NoReference."""
    given = [item for item in inputs if item is not None]
    activation = record_of(node).reads != 0 and any(i.activation for i in given)
    values = [None if item is None else _working_value(node, item) for item in inputs]

    def run(arrays: Sequence[Array | None]) -> Sequence[Array]:
        return evaluator.run_node(node, list(arrays))

    try:
        step = Evaluation(attributes_of(node), values, run(values), run)
        rule = bound_for(node, evaluator.opset)
        if reason := _why_unbounded(node, step, inputs, rule):
            return [Estimate(value, None, activation, reason) for value in step.outputs]
        errors = _errors(node, step, inputs, activation, rule)
        if (more := rewrites.error(node, step)) is not None:
            errors[0] = more if errors[0] is None else errors[0] + more
    except (IndexError, ValueError) as error:  # A faulty node upstream may have given any shape.
        raise NoReference(f"its inputs do not fit: {error}") from error
    return [
        Estimate(value, error, activation)
        for value, error in zip(step.outputs, errors, strict=True)
    ]


def _working_value(node: ir.Node, item: Estimate) -> Array:
    """Our references widen by themselves, and read T from the data's type."""
    keep = operator_of(node) is not None or not (item.is_float and item.activation)
    return item.value if keep else widen(item.value)


def _why_unbounded(
    node: ir.Node, step: Evaluation, inputs: Sequence[Estimate | None], rule: Bound | None
) -> str | None:
    """Such outputs can still be held to their shape and to being finite. Raises NoReference."""
    if record_of(node).reads == 0:
        return None
    given = [item for item in inputs if item is not None]
    reason = next((item.unbounded for item in given if item.unbounded), None)
    uncertain = reason is not None or any(item.error is not None for item in given)
    floats = any(isinstance(each, np.ndarray) and is_float(each.dtype) for each in step.outputs)
    if floats and rule is None:
        reason = reason or f"{describe(node)} has no error bound"
    elif floats and rule is not None and rule.spread is None and uncertain:
        reason = reason or f"{describe(node)} needs its inputs to be recorded"
    if reason and uncertain and (has_trait(node, Trait.SIZED_BY_VALUES) or not floats):
        raise NoReference(reason)
    return reason


def _errors(
    node: ir.Node,
    step: Evaluation,
    inputs: Sequence[Estimate | None],
    activation: bool,
    rule: Bound | None,
) -> list[Array | None]:
    uncertain = {
        index: item.error
        for index, item in enumerate(inputs)
        if item is not None and item.error is not None and record_of(node).reads != 0
    }
    floats = [isinstance(array, np.ndarray) and is_float(array.dtype) for array in step.outputs]
    if not any(floats):
        if uncertain and activation and has_trait(node, Trait.COMPARES | Trait.LOGICAL):
            return [doubt(node, step, uncertain)]
        if uncertain and activation:
            raise NoReference(f"{describe(node)} decides by values that were not recorded")
        if (
            activation
            and not has_trait(node, Trait.CASTS | Trait.COMPARES | Trait.INSPECTS)
            and any(i and i.is_float for i in inputs)
        ):
            raise NoReference(f"{describe(node)} decides by float arithmetic that has no bound")
        return [None] * len(floats)

    assert rule is not None
    parts = [] if rule.arithmetic is None else [rule.arithmetic(step)]
    if uncertain and rule.spread is not None:
        parts.append(rule.spread(step, uncertain))
    return [
        sum((part[index] for part in parts), np.zeros(())) if parts and is_real else None
        for index, is_real in enumerate(floats)
    ]
