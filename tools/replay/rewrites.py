"""The roundings that a session's rewrites add to a convolution whose neighbours are fused with it.

A filter is rounded anew once a batch norm is folded into it, or its taps are merged for an
upsampling. A sum over the parts of a Concat is rounded after each part.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.opset.batch_norm import BATCH_NORM_MIXED
from ortgrad.opset.conv import CONV_DGRAD, CONV_FPROP
from ortgrad.opset.nearest import NEAREST_INTERP, NEAREST_INTERP_GRAD
from ortgrad.opset.numerics import FLOAT32, Array, rounding_error, widen
from ortgrad.opset.table import operator_of
from ortgrad.tools.replay.step import Step, by_products

_PASSES_ON = ("Cast", "CastLike", "Concat", "Dropout", "Identity", "Split")


def is_frozen_norm(node: ir.Node) -> bool:
    return operator_of(node) is BATCH_NORM_MIXED and not node.attributes.get_int("training_mode")


class Rewrites:
    """A value is `hidden` if the run never made it. `shape` is asked only about earlier values."""

    def __init__(
        self, hidden: Callable[[ir.Value], bool], shape: Callable[[ir.Value], tuple[int, ...]]
    ) -> None:
        self._hidden, self._shape = hidden, shape

    def error(self, node: ir.Node, step: Step) -> Array | None:
        """What the first output may be off by, beyond its arithmetic."""
        error = self.partial_sum_error(node, step)
        if not _has_filter(node) or not self.has_new_filter(node):
            return error
        # The reference's filter is rounded too, which makes two roundings between them.
        (more,) = by_products(step, {1: 2 * _rounding(node, step.input(1))})
        return more if error is None else error + more

    def partial_sum_error(self, node: ir.Node, step: Step) -> Array | None:
        """The share of `error` that comes from summing over the parts of a Concat."""
        if is_frozen_norm(node):  # Its shift is folded into the first part's sum.
            cuts = sum(len(self._cuts(conv)) for conv in self._before(node))
            return cuts * _rounding(node, step.outputs[0]) if cuts else None
        if not _has_filter(node):
            return None
        errors = [_rounding(node, size) for size in self._partial_sums(node, step)]
        return sum(errors, np.zeros(())) if errors else None

    def has_new_filter(self, conv: ir.Node) -> bool:
        return any(operator_of(node) is NEAREST_INTERP for node in self._before(conv)) or any(
            is_frozen_norm(node) or operator_of(node) is NEAREST_INTERP_GRAD
            for node in self._after(conv)
        )

    def _partial_sums(self, conv: ir.Node, step: Step) -> Iterator[Array]:
        """The size of each, as that of the whole and of what is still to be added."""
        x, w, rest = step.input(0), step.input(1), np.zeros(())
        for end, start in itertools.pairwise([x.shape[1], *self._cuts(conv)[::-1]]):
            rest = rest + step.run([x[:, start:end], w[:, start:end]])[0]
            yield np.abs(step.outputs[0]) + np.abs(rest)

    def _cuts(self, conv: ir.Node) -> list[int]:
        """The channels at which a new part of X starts."""
        plain = conv.attributes.get_int("group", 1) == 1
        plain &= operator_of(conv) is CONV_FPROP and not conv.attributes.get_int("channels_last")
        joins = (n for n in self._before(conv) if n.op_type == "Concat" and n.inputs[1:])
        if not plain or (concat := next(joins, None)) is None:
            return []
        shapes = [self._shape(part) for part in concat.inputs if part is not None]
        if concat.attributes.get_int("axis") not in (1, 1 - len(shapes[0])):
            return []
        return list(itertools.accumulate(shape[1] for shape in shapes[:-1]))

    def _before(self, node: ir.Node) -> Iterator[ir.Node]:
        return self._reach(node.inputs[0], lambda v: [v.producer()], lambda n: n.inputs)

    def _after(self, node: ir.Node) -> Iterator[ir.Node]:
        return self._reach(node.outputs[0], ir.Value.consumers, lambda n: n.outputs)

    def _reach(
        self,
        start: ir.Value | None,
        nodes_at: Callable[[ir.Value], Iterable[ir.Node | None]],
        values_at: Callable[[ir.Node], Iterable[ir.Value | None]],
    ) -> Iterator[ir.Node]:
        """The nodes that hidden values lead to, also through those that only pass data on."""
        pending, seen = [start], set()
        while pending:
            value = pending.pop()
            for node in nodes_at(value) if value is not None and self._hidden(value) else ():
                if node is not None and node not in seen:
                    seen.add(node)
                    yield node
                    if node.op_type in _PASSES_ON:
                        pending += values_at(node)


def _has_filter(node: ir.Node) -> bool:
    return operator_of(node) is CONV_FPROP or operator_of(node) is CONV_DGRAD


def _rounding(node: ir.Node, array: Array) -> Array:
    """Relative, since a folded gain moves a value within its binade."""
    dtype, size = (node.outputs[0].dtype or FLOAT32).numpy(), np.abs(widen(array))
    smallest = rounding_error(np.zeros(()), dtype)
    return np.asarray(float(ml_dtypes.finfo(dtype).eps) / 2 * size + smallest)
