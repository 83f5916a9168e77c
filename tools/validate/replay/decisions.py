"""Applies a node's bound to its outputs, including those that it decides: integers and booleans."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import NoReference, is_float_array
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import describe, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome


def outcomes(
    node: ir.Node,
    bound: Bound | None,
    evaluation: Evaluation,
    errors: Errors,
    observed: Observed | None = None,
) -> list[Outcome]:
    """Returns each output with its error: the node's own, plus what the inputs' `errors` cause.

    A node with a float output must have a bound. Raises NoReference.
    """
    try:
        if bound is not None and bound.decide:
            found = list(bound.decide(evaluation, errors, observed or {}))
            found += map(Outcome, evaluation.outputs[len(found) :])
        else:
            found = list(map(Outcome, evaluation.outputs, _errors(node, bound, evaluation, errors)))
    except Declined as reason:
        raise NoReference(f"{describe(node)} cannot be followed, as {reason}") from reason
    return list(map(_tidied, found[: len(evaluation.outputs)]))


def _tidied(outcome: Outcome) -> Outcome:
    """Drops an error of zero from integers, so that later nodes can use them as indices."""
    certain = outcome.error is not None and not np.any(outcome.error)
    return Outcome(outcome.value) if certain and not is_float_array(outcome.value) else outcome


def _errors(
    node: ir.Node, bound: Bound | None, evaluation: Evaluation, errors: Errors
) -> Sequence[Array | None]:
    floats = list(map(is_float_array, evaluation.outputs))
    if not any(floats) and not errors:
        return [None] * len(floats)
    if has_trait(node, Trait.COMPARES | Trait.LOGICAL):
        return [_doubt(node, evaluation, errors)]
    if bound is None or not _can_spread(node, bound, evaluation, errors):
        raise NoReference(f"{describe(node)} decides by values that were not recorded")
    parts = [bound.arithmetic(evaluation)] if bound.arithmetic and any(floats) else []
    if errors and bound.spread is not None:
        parts.append(bound.spread(evaluation, errors))
    return [
        sum((part[index] for part in parts), np.zeros(()))
        if parts and (is_real or not any(floats))
        else None
        for index, is_real in enumerate(floats)
    ]


def _can_spread(node: ir.Node, bound: Bound, evaluation: Evaluation, errors: Errors) -> bool:
    """Returns whether the errors are those of quantities. An index in doubt may pick anything."""
    data = record_of(node).data
    settings = [index for index in errors if data is not None and index >= data]
    return (not errors or bound.spread is not None) and all(
        is_float_array(evaluation.input(index)) for index in settings
    )


def _doubt(node: ir.Node, evaluation: Evaluation, errors: Errors) -> Array:
    """Returns the error of a boolean output, which is 1 where it is in doubt."""
    margin = sum(errors.values(), np.zeros(evaluation.outputs[0].shape))
    found = margin != 0
    if has_trait(node, Trait.COMPARES):
        found &= ~(
            np.abs(np.subtract(evaluation.input(0), evaluation.input(1), dtype=np.float64)) > margin
        )
    return np.asarray(found, np.float64)
