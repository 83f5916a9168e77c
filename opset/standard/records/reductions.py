"""Operators that combine the elements along some axes."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operators import add_reduce
from ortgrad.opset.standard import bounds, mixing
from ortgrad.opset.standard.bounds import Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import require_float32
from ortgrad.opset.standard.record import Record, kind


class Reduction:
    """The axes that a node reduces. They may be known only in a run, and None means all."""

    def __init__(self, op: Builder, node: Node) -> None:
        self._op, self._node = op, node
        self._idles = node.attributes.get("noop_with_empty_axes")
        given = node.optional(1)
        listed = op.integers(given) if given else list(node.attributes.get("axes", ()))
        self.keeps = int(bool(node["keepdims"]))
        self.axes = given if listed is None else listed or ([] if self._idles else None)

    def __call__(self, op_type: str, full: ir.Value, keepdims: int | None = None) -> ir.Value:
        """Applies another reduction to the same axes."""
        keepdims = self.keeps if keepdims is None else keepdims
        return self._op(
            op_type, full, self.axes, keepdims=keepdims, noop_with_empty_axes=self._idles
        )

    def restore(self, reduced: ir.Value) -> ir.Value:
        """Makes a tensor like the output broadcast against the input."""
        return reduced if self.keeps or not self.axes else self._op("Unsqueeze", reduced, self.axes)

    def count(self) -> ir.Value | float:
        if isinstance(self.axes, ir.Value):
            return self._op("Div", self._op.count(self._node.x), self._op.count(self._node.y))
        return self._op.count(self._node.x, self.axes)


def _fast(kind: str) -> Callable[[Builder, Node], ir.Value]:
    def fast(op: Builder, node: Node) -> ir.Value:
        require_float32([node.x])
        reduction, rank = Reduction(op, node), op.rank(node.x)
        if isinstance(reduction.axes, ir.Value):
            raise Declined("its axes are not constant")
        axes = range(rank) if reduction.axes is None else reduction.axes
        decline_if(not axes, "it reduces no axis")
        decline_if(not all(-rank <= axis < rank for axis in axes), "an axis is out of range")
        return add_reduce(op, kind, node.x, sorted({axis % rank for axis in axes}), reduction.keeps)

    return fast


def _sum_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [op.expand_like(Reduction(op, node).restore(dy), node.x)]


def _mean_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return _sum_gradient(op, node, dy / Reduction(op, node).count())


def _max_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Shares dY equally among the elements that tie for the maximum."""
    reduce = Reduction(op, node)
    wins = op("Equal", node.x, reduce("ReduceMax", node.x, keepdims=1))
    winners = reduce("ReduceSum", op("Where", wins, 1.0, 0.0), keepdims=1)
    return [op("Where", wins, reduce.restore(dy) / winners, 0.0)]


def _l2_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Scales X by dY / Y. A norm of zero passes no gradient, where Sqrt's rule would give NaN."""
    share = op("Where", op("Equal", node.y, 0.0), 0.0, dy / node.y)
    return [Reduction(op, node).restore(share) * node.x]


def _total(op: Builder, node: Node, terms: ir.Value) -> ir.Value:
    return Reduction(op, node)("ReduceSum", terms)


def _reduce_min(op: Builder, node: Node) -> ir.Value:
    return -Reduction(op, node)("ReduceMax", -node.x)


def _log_sum_exp(op: Builder, node: Node) -> ir.Value:
    """Subtracts the largest element first, unless it is infinite, so that no Exp overflows."""
    reduce = Reduction(op, node)
    largest = reduce("ReduceMax", node.x)
    shift = op("Where", op("Less", op("Abs", largest), math.inf), largest, 0.0)
    return op("Log", reduce("ReduceSum", op("Exp", node.x - reduce.restore(shift)))) + shift


def _log_sum_exp_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    reduction = Reduction(op, node)
    weights = op("Exp", node.x - reduction.restore(node.y))
    return [reduction.restore(dy) * weights]


def _over_image(op_type: str) -> Callable[[Builder, Node], ir.Value]:
    def decomposition(op: Builder, node: Node) -> ir.Value:
        decline_if(op.rank(node.x) < 3, "its input has no spatial axis")
        return op(op_type, node.x, list(range(2, op.rank(node.x))))

    return decomposition


def _cum_sum_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    attributes = node.attributes | {"reverse": int(not node.attributes.get("reverse"))}
    return [op("CumSum", dy, node.input(1), **attributes)]


def terms_per_result(node: Evaluation) -> int:
    return node.input(0).size // max(node.outputs[0].size, 1)


# A reduction that accumulates, and so needs float32's range.
_sum_of = kind(Trait.REDUCES | Trait.STAYS_WIDE, data=1)
# A reduction that picks one of its elements.
_extreme = kind(Trait.REDUCES | Trait.SELECTS, data=1)

RECORDS = (
    _sum_of(
        "ReduceSum",
        Trait.SUMS,
        gradient=_sum_gradient,
        fast=_fast("sum"),
        bound=bounds.sums(terms_per_result),
    ),
    _sum_of("ReduceL1", decomposition=lambda op, node: _total(op, node, op("Abs", node.x))),
    _sum_of(
        "ReduceL2",
        decomposition=lambda op, node: op("Sqrt", _total(op, node, node.x * node.x)),
        gradient=_l2_gradient,
    ),
    _sum_of("ReduceLogSum", decomposition=lambda op, node: op("Log", _total(op, node, node.x))),
    _sum_of("ReduceLogSumExp", decomposition=_log_sum_exp, gradient=_log_sum_exp_gradient),
    _sum_of("ReduceSumSquare", decomposition=lambda op, node: _total(op, node, node.x * node.x)),
    Record(
        "ReduceMean",
        Trait.REDUCES,
        data=1,
        gradient=_mean_gradient,
        fast=_fast("mean"),
        bound=bounds.sums(terms_per_result, mean=True),
    ),
    _extreme("ReduceMax", gradient=_max_gradient, fast=_fast("max")),
    _extreme("ReduceMin", decomposition=_reduce_min),
    Record(
        "GlobalAveragePool",
        Trait.POOLS | Trait.REDUCES,
        decomposition=_over_image("ReduceMean"),
        bound=bounds.sums(terms_per_result, mean=True),
    ),
    Record(
        "GlobalMaxPool",
        Trait.POOLS | Trait.REDUCES | Trait.SELECTS,
        decomposition=_over_image("ReduceMax"),
    ),
    Record(
        "CumSum",
        Trait.STAYS_WIDE | Trait.SUMS,
        data=1,
        mixes=mixing.cumulative,
        gradient=_cum_sum_gradient,
        bound=bounds.sums(lambda node: max(node.x.shape)),
        example={"axis": np.array(1)},
    ),
)
