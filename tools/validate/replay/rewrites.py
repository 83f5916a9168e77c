"""Bounds the roundings that a session's passes have recorded as added to a convolution.

A filter is rounded anew once a batch norm is folded into it, or its taps are merged for an
upsampling. A sum over the parts of a Concat is rounded after each part.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.provenance import AddedRounding, Rounded
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP
from ortgrad.opset.core.numerics import FLOAT32, Array, rounding_error, widen
from ortgrad.opset.core.table import operator_of
from ortgrad.opset.standard.bounds import Evaluation, by_products


def is_frozen_norm(node: ir.Node) -> bool:
    return operator_of(node) is BATCH_NORM_MIXED and not node.attributes.get_int("training_mode")


@dataclasses.dataclass(frozen=True)
class Rewrites:
    """Holds the added roundings, by the node of the converted model that they concern."""

    added: Mapping[ir.Node, Sequence[AddedRounding]] = dataclasses.field(default_factory=dict)

    def error(self, node: ir.Node, evaluation: Evaluation) -> Array | None:
        """Returns what the first output may be off by, beyond its arithmetic."""
        error = self.partial_sum_error(node, evaluation)
        if not _has_filter(node) or not self.has_new_filter(node):
            return error
        # The reference's filter is rounded too, which makes two roundings between them.
        (more,) = by_products(evaluation, {1: 2 * _rounding(node, evaluation.input(1))})
        return more if error is None else error + more

    def partial_sum_error(self, node: ir.Node, evaluation: Evaluation) -> Array | None:
        """Returns the share of `error` that comes from summing over the parts of a Concat."""
        if is_frozen_norm(node):  # Its shift is folded into the first part's sum.
            cuts = len(self._cuts(node))
            return cuts * _rounding(node, evaluation.outputs[0]) if cuts else None
        if not _has_filter(node):
            return None
        errors = [_rounding(node, size) for size in self._partial_sums(node, evaluation)]
        return sum(errors, np.zeros(())) if errors else None

    def has_new_filter(self, conv: ir.Node) -> bool:
        return any(each.what is Rounded.FILTER for each in self.added.get(conv, ()))

    def _partial_sums(self, conv: ir.Node, evaluation: Evaluation) -> Iterator[Array]:
        """Bounds each partial sum by the whole sum and by what is still to be added."""
        x, w, rest = evaluation.input(0), evaluation.input(1), np.zeros(())
        for end, start in itertools.pairwise([x.shape[1], *self._cuts(conv)[::-1]]):
            rest = rest + evaluation.run([x[:, start:end], w[:, start:end]])[0]
            yield np.abs(evaluation.outputs[0]) + np.abs(rest)

    def _cuts(self, node: ir.Node) -> list[int]:
        """Returns the channels at which a new part of X starts."""
        return sorted({cut for each in self.added.get(node, ()) for cut in each.cuts})


def _has_filter(node: ir.Node) -> bool:
    return operator_of(node) is CONV_FPROP or operator_of(node) is CONV_DGRAD


def _rounding(node: ir.Node, array: Array) -> Array:
    """Bounds a rounding relatively, since a folded gain moves a value within its binade."""
    dtype, size = (node.outputs[0].dtype or FLOAT32).numpy(), np.abs(widen(array))
    smallest = rounding_error(np.zeros(()), dtype)
    return np.asarray(float(ml_dtypes.finfo(dtype).eps) / 2 * size + smallest)
