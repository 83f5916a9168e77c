"""Operators that combine the elements along some axes."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule


class _Reduction:
    """The axes that a node reduces. They may be known only in a run, and None means all."""

    def __init__(self, op: Emitter, node: Forward) -> None:
        self._op, self._x = op, node.x
        self._keeps = node.attributes.get("keepdims", 1)
        self._idles = node.attributes.get("noop_with_empty_axes", 0)
        self._y, given = node.y, node.optional(1)
        self._axes: ir.Value | Sequence[int] | None
        if node.source.op_type.startswith("Global"):
            self._axes = list(range(2, op.rank(node.x)))
        elif given is not None and op.integers(given) is None:
            self._axes = given
        else:
            self._axes = (op.integers(given) if given else None) or ([] if self._idles else None)

    def restore(self, reduced: ir.Value) -> ir.Value:
        """A tensor like the output, made to broadcast against the input."""
        if self._keeps or not self._axes:
            return reduced
        return self._op("Unsqueeze", reduced, self._axes)

    def apply(self, op_type: str, full: ir.Value) -> ir.Value:
        return self._op(op_type, full, self._axes, noop_with_empty_axes=self._idles)

    def count(self) -> ir.Value | float:
        if isinstance(self._axes, ir.Value):
            return self._op.count(self._x) / self._op.count(self._y)
        return self._op.count(self._x, self._axes)


def _sum(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op.expand_like(_Reduction(op, node).restore(dy), node.x)]


def _mean(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return _sum(op, node, dy / _Reduction(op, node).count())


def _extreme(op_type: str) -> Rule:
    """Elements that tie share the gradient."""

    def rule(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
        reduction = _Reduction(op, node)
        wins = op("Equal", node.x, reduction.apply(op_type, node.x))
        winners = reduction.apply("ReduceSum", op("Where", wins, 1.0, 0.0))
        return [op("Where", wins, reduction.restore(dy) / winners, 0.0)]

    return rule


def _l1(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [_Reduction(op, node).restore(dy) * op("Sign", node.x)]


def _l2(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    share = op("Where", op("Equal", node.y, 0.0), 0.0, dy / node.y)
    return [_Reduction(op, node).restore(share) * node.x]


def _sum_square(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [_Reduction(op, node).restore(dy * 2.0) * node.x]


def _log_sum_exp(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    reduction = _Reduction(op, node)
    weights = op("Exp", node.x - reduction.restore(node.y))
    return [reduction.restore(dy) * weights]


def _cum_sum(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    attributes = node.attributes | {"reverse": int(not node.attributes.get("reverse"))}
    return [op("CumSum", dy, node.input(1), **attributes)]


RULES: dict[str, Rule] = {
    "CumSum": _cum_sum,
    "GlobalAveragePool": _mean,
    "GlobalMaxPool": _extreme("ReduceMax"),
    "ReduceL1": _l1,
    "ReduceL2": _l2,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _extreme("ReduceMax"),
    "ReduceMean": _mean,
    "ReduceMin": _extreme("ReduceMin"),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_square,
}
