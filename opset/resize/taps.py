"""Weighted sums along one axis, and their transposes: average pooling and linear resizing.

Output `o` is the sum over `t` of `weights[o, t] * input[indices[o, t]]`. `Taps` computes that in
float64, and `LoweredTaps` emits it as standard operators.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.sums import roundoff_of_sums

# On each axis a weight is rounded, and so is its product.
_ROUNDINGS = 2


@dataclasses.dataclass(frozen=True)
class Taps:
    axis: int
    size: int  # The length of the input along the axis.
    indices: Array
    weights: Array

    def apply(self, x: Array) -> Array:
        rows = np.moveaxis(x, self.axis, -1)
        y = np.zeros((*rows.shape[:-1], len(self.indices)))
        for indices, weights in zip(self.indices.T, self.weights.T, strict=True):
            y += np.where(weights == 0, 0, rows[..., indices] * weights)
        return np.moveaxis(y, -1, self.axis)

    def apply_transposed(self, dy: Array) -> Array:
        rows = np.moveaxis(dy, self.axis, 0)
        dx = np.zeros((self.size, *rows.shape[1:]))
        for indices, weights in zip(self.indices.T, self.weights.T, strict=True):
            used = weights != 0
            np.add.at(dx, indices[used], (rows[used].T * weights[used]).T)
        return np.moveaxis(dx, 0, self.axis)


def weighted_sums(axes: Sequence[Taps], x: Array) -> Array:
    x = widen(x)
    for taps in axes:
        x = taps.apply(x)
    return x


def transposed_sums(axes: Sequence[Taps], dy: Array) -> Array:
    dy = widen(dy)
    for taps in axes:
        dy = taps.apply_transposed(dy)
    return dy


def weighted_sums_error(axes: Sequence[Taps], x: Array) -> Array:
    terms = math.prod(taps.indices.shape[1] for taps in axes)
    return _sums_error(weighted_sums, axes, x, terms)


def transposed_sums_error(axes: Sequence[Taps], dy: Array) -> Array:
    terms = math.prod(int(np.bincount(taps.indices.ravel()).max(initial=0)) for taps in axes)
    return _sums_error(transposed_sums, axes, dy, terms)


def _sums_error(
    sums: Callable[[Sequence[Taps], Array], Array], axes: Sequence[Taps], x: Array, terms: int
) -> Array:
    unweighted = [dataclasses.replace(taps, weights=np.sign(taps.weights)) for taps in axes]
    roundings = terms + _ROUNDINGS * len(axes)
    relative = roundoff_of_sums(x, roundings, functools.partial(sums, unweighted))
    return np.asarray(relative * sums(axes, np.abs(x)))


@dataclasses.dataclass(frozen=True)
class LoweredTaps:
    """Emits the sums along one axis of a float32 tensor. `size` is a list of one integer."""

    op: Builder
    rank: int
    axis: int
    size: ir.Value
    indices: ir.Value
    weights: ir.Value

    def apply(self, x: ir.Value) -> ir.Value:
        taps = self.op("Gather", x, self.indices, axis=self.axis)
        return self.op("ReduceSum", self._weighted(taps), [self.axis + 1], keepdims=0)

    def apply_transposed(self, dy: ir.Value) -> ir.Value:
        op = self.op
        indices = op("Reshape", self.indices, [-1])
        shape = resized_shape(op, dy, self.axis, op("Shape", indices))
        terms = self._weighted(op("Unsqueeze", dy, [self.axis + 1]))
        targets = op("Expand", along(op, indices, self.axis, self.rank), shape)
        terms = op("Reshape", terms, shape, allowzero=1)
        return scatter_add(op, terms, targets, self.axis, self.size)

    def _weighted(self, taps: ir.Value) -> ir.Value:
        return taps * along(self.op, self.weights, self.axis, self.rank)


def along(op: Builder, table: ir.Value, axis: int, rank: int) -> ir.Value:
    """Make a table broadcast over the axes that follow `axis`."""
    following = rank - 1 - axis
    return op("Unsqueeze", table, list(range(-following, 0))) if following else table


def resized_shape(op: Builder, value: ir.Value, axis: int, size: ir.Value) -> ir.Value:
    return op.concat(op("Shape", value, end=axis), size, op("Shape", value, start=axis + 1))


def scatter_add(
    op: Builder, terms: ir.Value, targets: ir.Value, axis: int, size: ir.Value
) -> ir.Value:
    zeros = op("ConstantOfShape", resized_shape(op, terms, axis, size))
    return op("ScatterElements", zeros, targets, terms, axis=axis, reduction="add")
