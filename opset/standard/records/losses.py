"""The softmax family, and the losses that are built on it."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, widen
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, shape_rules
from ortgrad.opset.standard.bounds import LIBRARY_ERROR, Bound, Errors, Evaluation, underflow_of_exp
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference import indexing, normalization

_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


def _shifted(op: Builder, node: Node) -> tuple[ir.Value, list[int]]:
    """Returns X less the maximum of its row, so that no Exp overflows, and the row's axes."""
    rank, axis = op.rank(node.x), node["axis"]
    decline_if(not -rank <= axis < rank, "its axis is out of range")
    flattens = node.opset < _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS
    axes = list(range(axis % rank, rank)) if flattens else [axis % rank]
    return node.x - op("ReduceMax", node.x, axes), axes


def _softmax(op: Builder, node: Node) -> ir.Value:
    shifted, axes = _shifted(op, node)
    powers = op("Exp", shifted)
    return powers / op.sum(powers, axes)


def _log_softmax(op: Builder, node: Node) -> ir.Value:
    shifted, axes = _shifted(op, node)
    return shifted - op("Log", op.sum(op("Exp", shifted), axes))


def _softmax_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """A fully masked row is NaN. If the model replaces that, dY is 0 there, and so must dX be."""
    y = node.y
    if any(user.op_type in ("IsNaN", "Where") for user in y.consumers()):
        y = op("Where", op("And", op("IsNaN", y), op("Equal", dy, 0.0)), 0.0, y)
    return [(dy - op.sum(dy * y, [node["axis"]])) * y]


def _log_softmax_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [dy - op("Exp", node.y) * op.sum(dy, [node["axis"]])]


def _along_one_axis(bound: Bound) -> Bound:
    """Limits a bound to rows along one axis. Before opset 13, they span `axis` and all after it."""

    def by_node(node: Node) -> Bound | None:
        last = -1 if node.y.shape is None else len(node.y.shape) - 1
        holds = node.opset >= _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS or node["axis"] in (-1, last)
        return bound if holds else None

    return Bound(by_node=by_node)


def _row_roundoff(node: Evaluation, probabilities: Array) -> Array:
    """Bounds each row's sum. Before opset 13, `_along_one_axis` ensures that the axis is -1."""
    axis = node.attributes.get("axis", -1)
    return roundoff_of_sums(
        probabilities, probabilities.shape[axis], lambda each: each.sum(axis, keepdims=True)
    )


def _softmax_error(node: Evaluation) -> list[Array]:
    y = node.outputs[0]
    exponent = np.abs(np.log(np.where(y > 0, y, 1)))
    relative = 2 * LIBRARY_ERROR + 2 * UNIT_ROUNDOFF * exponent + _row_roundoff(node, y)
    return [y * relative + underflow_of_exp(y)]


def _log_softmax_error(node: Evaluation) -> list[Array]:
    y = node.outputs[0]
    return [2 * LIBRARY_ERROR * (1 + np.abs(y)) + _row_roundoff(node, np.exp(y))]


def _log_range(node: Evaluation, errors: Errors) -> tuple[Array, Array]:
    """Returns the least and the most that the logarithm of each probability can be.

    Its own input moves one way, and all of those in the sum the other. So the large error of a
    masked input weighs no more than its probability.
    """
    x, axis = widen(node.x), node.attributes.get("axis", -1)
    error = np.where(np.isinf(x), 0, errors[0])
    low, high = x - error, x + error
    least = low - np.logaddexp.reduce(high, axis, keepdims=True)
    most = np.minimum(high - np.logaddexp.reduce(low, axis, keepdims=True), 0)
    return np.where(np.isnan(least), -np.inf, least), np.where(np.isnan(most), 0, most)


def _softmax_spread(node: Evaluation, errors: Errors) -> list[Array]:
    (least, most), y = _log_range(node, errors), node.outputs[0]
    return [np.maximum(np.exp(most) - y, y - np.exp(least))]


def _log_softmax_spread(node: Evaluation, errors: Errors) -> list[Array]:
    (least, most), y = _log_range(node, errors), node.outputs[0]
    return [np.where(np.isinf(y), 0, np.maximum(most - y, y - least))]


def _likelihood(op: Builder, node: Node, logs: ir.Value) -> ir.Value:
    """Emits the negative log likelihood. It gathers by label, so a run refuses one out of range."""
    labels, ignored = op.cast(node.input(1), ir.DataType.INT64), node.attributes.get("ignore_index")
    skipped = None if ignored is None else op("Equal", labels, ignored)
    labels = op("Where", skipped, 0, labels) if skipped else labels
    picked = op("GatherElements", logs, op("Unsqueeze", labels, [1]), axis=1)
    losses = -op("Squeeze", picked, [1])
    by_class = node.optional(2)
    weights = op("Gather", by_class, labels) if by_class else op.expand_like(1.0, labels)
    if skipped:
        losses, weights = (op("Where", skipped, 0.0, each) for each in (losses, weights))
    if node["reduction"] == "none":
        return losses * weights
    total = op("ReduceSum", losses * weights, keepdims=0)
    return total if node["reduction"] == "sum" else total / op("ReduceSum", weights, keepdims=0)


def _cross_entropy(op: Builder, node: Node) -> list[ir.Value]:
    flattens = node.opset < _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS and op.rank(node.x) > 2
    decline_if(flattens, "LogSoftmax takes no inner axis at its opset")
    logs = op("LogSoftmax", node.x, axis=1)
    return [_likelihood(op, node, logs), logs]


RECORDS = (
    Record(
        "Softmax",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        loss="cross_entropy",
        shape_rule=shape_rules.like_input,
        mixes=mixing.one_axis(-1),
        decomposition=_softmax,
        gradient=_softmax_gradient,
        reference=normalization.along_axis(normalization.softmax),
        bound=_along_one_axis(Bound(_softmax_error, _softmax_spread)),
    ),
    Record(
        "LogSoftmax",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        loss="cross_entropy",
        shape_rule=shape_rules.like_input,
        mixes=mixing.one_axis(-1),
        decomposition=_log_softmax,
        gradient=_log_softmax_gradient,
        reference=normalization.along_axis(normalization.log_softmax),
        bound=_along_one_axis(Bound(_log_softmax_error, _log_softmax_spread)),
    ),
    Record(
        "NegativeLogLikelihoodLoss",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        decomposition=lambda op, node: _likelihood(op, node, node.x),
        reference=indexing.negative_log_likelihood,
        example={"input": (3, 4), "target": [0, 3, 1]},
    ),
    Record(
        "SoftmaxCrossEntropyLoss",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        decomposition=_cross_entropy,
        reference=indexing.cross_entropy,
        example={"scores": (3, 4), "labels": [0, 3, 1]},
    ),
)
