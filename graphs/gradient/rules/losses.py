"""Softmax, and the losses that are built on it."""

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule


def _softmax(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    mean = op.sum(dy * node.y, [node.attributes.get("axis", -1)])
    return [(dy - mean) * node.y]


def _through_softmax(op: Emitter, dlog: ir.Value, probabilities: ir.Value, axis: int) -> ir.Value:
    return dlog - probabilities * op.sum(dlog, [axis])


def _log_softmax(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [_through_softmax(op, dy, op("Exp", node.y), node.attributes.get("axis", -1))]


def _likelihood(op: Emitter, node: Forward, dy: ir.Value, logs: ir.Value) -> Gradients:
    """The gradients of the log-probabilities, the labels and the class weights."""
    rank, weights = op.rank(node.x), node.optional(2)
    labels = op("Unsqueeze", op.cast(node.input(1), ir.DataType.INT64), [1])
    column = [0, *range(2, rank)]
    classes = op("Range", 0, op("Squeeze", op.shape(node.x, [1])), 1)
    hits = op("Equal", labels, op("Unsqueeze", classes, column))
    if (ignored := node.attributes.get("ignore_index")) is not None:
        hits = op("And", hits, op("Not", op("Equal", labels, ignored)))
    weight = 1.0 if weights is None else op("Unsqueeze", weights, column)

    reduction, losses = node.attributes.get("reduction", "mean"), -logs
    if reduction == "none":
        dy = op("Unsqueeze", dy, [1])
    elif reduction == "mean":
        dy = dy / op("ReduceSum", op("Where", hits, weight, 0.0), keepdims=0)
        losses = losses - node.y  # The weights are the divisor too.
    dlogs = op("Where", hits, -(dy * weight), 0.0)
    dweights = op.sum(op("Where", hits, dy * losses, 0.0), column, keepdims=0)
    return [dlogs, None, weights and dweights]


def _negative_log_likelihood(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return _likelihood(op, node, dy, node.x)


def _cross_entropy(
    op: Emitter, node: Forward, dy: ir.Value | None, dlogs: ir.Value | None = None
) -> Gradients:
    others: Gradients = []
    if dy is not None:
        from_loss, *others = _likelihood(op, node, dy, op("LogSoftmax", node.x, axis=1))
        dlogs = from_loss if dlogs is None else dlogs + from_loss
    assert dlogs is not None
    return [_through_softmax(op, dlogs, op("Softmax", node.x, axis=1), 1), *others]


RULES: dict[str, Rule] = {
    "LogSoftmax": _log_softmax,
    "NegativeLogLikelihoodLoss": _negative_log_likelihood,
    "Softmax": _softmax,
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
