"""Operators that pick elements by their rank."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, ties
from ortgrad.opset.standard.bounds import Bound, Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Call, Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference import normalization

_FIRST_OPSET_WITH_ONE_AXIS = 13


def _negated(array: Array) -> Array:
    """Reverses the order of numbers. The complement does so for integers, without an overflow."""
    return -array if is_float(array.dtype) else ~array


def _rows(node: Evaluation, errors: Errors, axis: int) -> tuple[Array, Array | None]:
    """Returns X and its error, with `axis` last."""
    x = np.moveaxis(widen(node.x) if is_float(node.x.dtype) else node.x, axis, -1)
    if 0 not in errors:
        return x, None
    return x, np.moveaxis(np.broadcast_to(errors[0], node.x.shape), axis, -1)


def _top_k(call: Call) -> list[Array]:
    axis = call.attributes["axis"]
    count = call.attributes["k"] if "k" in call.attributes else call.input(1).item()
    keys = _negated(call.x) if call.attributes.get("largest", 1) else call.x
    indices = np.take(np.argsort(keys, axis, kind="stable"), np.arange(count), axis)
    return [np.take_along_axis(call.x, indices, axis), indices]


def _decide_top_k(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    axis, ordered = node.attributes.get("axis", -1), bool(node.attributes.get("sorted", 1))
    decline_if(not ordered and not observed, "the order of its results is free")
    x, margin = _rows(node, errors, axis)
    scores = x if node.attributes.get("largest", 1) else _negated(x)
    shape = node.outputs[0].shape
    seen = {i: np.moveaxis(each, axis, -1) for i, each in observed.items() if each.shape == shape}
    expected = np.argsort(_negated(scores), -1, kind="stable")[..., : shape[axis]]
    if 0 in seen and 1 not in seen:
        # Only the values are judged. The k-th largest moves by at most the largest error.
        keys = _negated(seen[0]) if node.attributes.get("largest", 1) else seen[0]
        ranks = np.argsort(np.argsort(widen(keys), -1, kind="stable"), -1)
        indices = expected if ordered else np.take_along_axis(expected, ranks, -1)
        error = None if margin is None else margin.max(-1, keepdims=True, initial=0)
    else:
        indices = ties.ranked(scores, margin, expected, seen.get(1), ordered=ordered)
        error = None if margin is None else np.take_along_axis(margin, indices, -1)
    values = np.take_along_axis(x, indices, -1).astype(node.outputs[0].dtype)
    return [
        Outcome(
            np.moveaxis(values, -1, axis), None if error is None else np.moveaxis(error, -1, axis)
        ),
        Outcome(np.moveaxis(indices, -1, axis)),
    ]


def _top_k_gradient(op: GradientBuilder, node: Node, dy: ir.Value, *indices: None) -> Gradients:
    zeros = op.expand_like(0.0, node.x)
    return [op("ScatterElements", zeros, node.outputs[1], dy, axis=node["axis"])]


def _decide_extreme(sign: int) -> Callable[[Evaluation, Errors, Observed], list[Outcome]]:
    """Returns the rule of ArgMax, or with a negative sign that of ArgMin.

    ONNX says which of two equal elements wins, so only an error in X or a NaN makes a tie.
    """

    def decide(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
        axis, y = node.attributes.get("axis", 0), node.outputs[0]
        x, margin = _rows(node, errors, axis)
        if margin is None and not np.isnan(x).any():
            return [Outcome(y)]
        rows, seen = (*x.shape[:-1], 1), observed.get(0)
        seen = seen.reshape(rows) if seen is not None and seen.shape == y.shape else None
        return [
            Outcome(ties.ranked(sign * widen(x), margin, y.reshape(rows), seen).reshape(y.shape))
        ]

    return decide


def _decide_hardmax(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    y, axis = node.outputs[0], node["axis"] % node.x.ndim
    if not y.size or not (errors or np.isnan(node.x).any()):
        return [Outcome(y)]
    # Before opset 13, a row spans `axis` and all axes after it.
    shape = y.shape if node.node.opset >= _FIRST_OPSET_WITH_ONE_AXIS else (*y.shape[:axis], -1)

    def rows(array: Array) -> Array:
        return np.moveaxis(np.broadcast_to(widen(array), y.shape).reshape(shape), axis, -1)

    got = observed[0] if 0 in observed and observed[0].shape == y.shape else None
    seen = None if got is None else rows(got).argmax(-1, keepdims=True)
    margin = rows(errors[0]) if errors else None
    winners = ties.ranked(rows(node.x), margin, rows(y).argmax(-1, keepdims=True), seen)
    hits = winners == np.arange(rows(y).shape[-1])
    if got is not None:  # In a row with a NaN, ORT finds no maximum at all.
        hits = np.where(np.isnan(rows(node.x)).any(-1, keepdims=True), rows(got) == 1, hits)
    return [Outcome(np.moveaxis(hits, -1, axis).reshape(y.shape).astype(y.dtype))]


RECORDS = (
    Record(
        "Hardmax",
        Trait.STEPWISE,
        mixes=mixing.one_axis(-1),
        gradient=lambda op, node, dy: [],
        reference=normalization.along_axis(normalization.hardmax),
        bound=Bound(decide=_decide_hardmax),
    ),
    Record(
        "TopK",
        data=1,
        mixes=mixing.one_axis(-1),
        gradient=_top_k_gradient,
        reference=_top_k,
        bound=Bound(decide=_decide_top_k),
        example={"K": [2]},
    ),
    Record("ArgMax", Trait.INSPECTS | Trait.REDUCES, bound=Bound(decide=_decide_extreme(1))),
    Record("ArgMin", Trait.INSPECTS | Trait.REDUCES, bound=Bound(decide=_decide_extreme(-1))),
)
