"""Batch, instance, group and layer normalisation."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule
from ortgrad.opset.errors import require
from ortgrad.opset.operator import DOMAIN

_FIRST_OPSET_WITH_GROUP_SCALES_BY_CHANNEL = 21


def _batch_norm(
    op: Emitter, node: Forward, dy: ir.Value | None, *more: ir.Value | None
) -> Gradients:
    scale, (mean, inv_std) = node.input(1), node.outputs[3:]
    flags = node.pick("training_mode", "channels_last")
    dy = dy or op.cast(op.expand_like(0.0, node.x), node.x.dtype or op.float_type)
    operands = (dy, node.x, scale, mean, inv_std)
    dx, dscale, dbias = op.several(3, "BatchNormMixedGrad", *operands, domain=DOMAIN, **flags)
    dmean = op.value(0.0)
    dvariance = dmean
    if not flags.get("training_mode"):
        gain = -(scale * inv_std)
        dmean = dbias * gain
        dvariance = dscale * gain * (inv_std * 0.5)
        if not any(more):
            return [dx, dscale, dbias, dmean, dvariance]
    elif not any(more):
        return [dx, dscale, dbias]

    # The outputs that hold statistics have gradients too.
    running_mean, running_variance, saved_mean, saved_inv_std = (
        each or op.expand_like(0.0, scale) for each in more
    )
    dmean = dmean + saved_mean
    slope = inv_std * inv_std * (inv_std * -0.5)
    dvariance = dvariance + saved_inv_std * slope
    kept = node.attributes.get("momentum", 0.9) if flags.get("training_mode") else 0.0
    dmean = dmean + running_mean * (1 - kept)
    dvariance = dvariance + running_variance * (1 - kept)
    if not flags.get("training_mode"):
        return [dx, dscale, dbias, dmean, dvariance]
    dx = dx + _through_moments(op, node, dmean, dvariance)
    return [dx, dscale, dbias, running_mean * kept, running_variance * kept]


def _through_moments(op: Emitter, node: Forward, dmean: ir.Value, dvariance: ir.Value) -> ir.Value:
    axes = list(range(op.rank(node.x)))
    del axes[-1 if node.attributes.get("channels_last") else 1]
    mean, dmean, dvariance = (op("Unsqueeze", v, axes) for v in (node.outputs[3], dmean, dvariance))
    spread = (node.x - mean) * (dvariance * 2.0)
    return (dmean + spread) / op.count(node.x, axes)


class _Standardized:
    """X with zero mean and unit variance along some axes."""

    def __init__(self, op: Emitter, node: Forward, x: ir.Value, axes: Sequence[int]) -> None:
        self._op, self._axes = op, list(axes)
        deviation = x - self._mean(x)
        variance = self._mean(deviation * deviation)
        self._std = op("Sqrt", variance + node.attributes.get("epsilon", 1e-05))
        self.value = deviation / self._std

    def backward(self, dvalue: ir.Value) -> ir.Value:
        along = self.value * self._mean(dvalue * self.value)
        return (dvalue - self._mean(dvalue) - along) / self._std

    def _mean(self, value: ir.Value) -> ir.Value:
        return self._op("ReduceMean", value, self._axes)


def _by_channel(op: Emitter, node: Forward, x: ir.Value, dy: ir.Value, rank: int) -> list[ir.Value]:
    """Each index of axis 1 has its own statistics, scale and bias."""
    normal, others = _Standardized(op, node, x, range(2, rank)), [0, *range(2, rank)]
    dx = normal.backward(dy * op("Unsqueeze", node.input(1), others))
    return [dx, *(op.sum(each, others, keepdims=0) for each in (dy * normal.value, dy))]


def _instance_norm(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return _by_channel(op, node, node.x, dy, op.rank(node.x))


def _group_norm(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    groups = node.attributes["num_groups"]
    if op.opset < _FIRST_OPSET_WITH_GROUP_SCALES_BY_CHANNEL:
        x, dy = (op("Reshape", each, [0, groups, -1]) for each in (node.x, dy))
        dx, *others = _by_channel(op, node, x, dy, 3)
        return [op.reshape_like(dx, node.x), *others]
    shape = op.concat([0, groups], op.shape(node.x, [1]) / groups, [-1])
    x, dy = (op("Reshape", each, shape) for each in (node.x, dy))
    normal = _Standardized(op, node, x, [2, 3])
    dx = normal.backward(dy * op("Reshape", node.input(1), [groups, -1, 1]))
    sums = [op.sum(each, [0, 3], keepdims=0) for each in (dy * normal.value, dy)]
    return [op.reshape_like(dx, node.x), *(op("Reshape", each, [-1]) for each in sums)]


def _layer_norm(op: Emitter, node: Forward, dy: ir.Value, *more: ir.Value | None) -> Gradients:
    require(not any(more), "a gradient cannot pass through its Mean or InvStdDev")
    axis, scale, bias = node.attributes.get("axis", -1), node.input(1), node.optional(2)
    axes = range(axis, 0 if axis < 0 else op.rank(node.x))
    normal = _Standardized(op, node, node.x, axes)
    dscale = op.sum_to(dy * normal.value, scale)
    return [normal.backward(dy * scale), dscale, bias and op.sum_to(dy, bias)]


RULES: dict[str, Rule] = {
    "BatchNormMixed": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
}
