"""The gradient rules of our public operators. A convolution and its transpose are each other's."""

from typing import Any

import onnx_ir as ir

from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import DOMAIN
from ortgrad.opset.resize.nearest import NEAREST_INTERP
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import GradientRule
from ortgrad.opset.standard.records.resize import given_scales


def _geometry(node: Node) -> dict[str, Any]:
    return node.attributes | {"domain": DOMAIN}


def _weight_gradients(op: GradientBuilder, node: Node, dy: ir.Value, x: ir.Value) -> list[ir.Value]:
    attributes = _geometry(node)
    if "kernel_shape" not in attributes:
        sizes = op.sizes(node.input(1))
        kernel = sizes[1:-1] if attributes.get("channels_last") else sizes[2:]
        static = all(isinstance(size, int) for size in kernel)
        require(static, "the gradient of its filter needs kernel_shape or a static filter size")
        attributes["kernel_shape"] = kernel
    return op.several(2, "ConvWgrad", dy, x, **attributes)


def _channel_sums(op: GradientBuilder, node: Node, dy: ir.Value) -> ir.Value:
    axes = list(range(op.rank(node.y)))
    del axes[-1 if node.attributes.get("channels_last") else 1]
    return op.sum(dy, axes, keepdims=0)


def _convolution(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    dx = op("ConvDgrad", dy, node.input(1), op.shape(node.x), **_geometry(node))
    if node.wanted[1]:
        return [dx, *_weight_gradients(op, node, dy, node.x)][: len(node.inputs)]
    return [dx, None, _channel_sums(op, node, dy) if any(node.wanted[2:]) else None]


def _transposed(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [
        op("ConvFprop", dy, node.input(1), **_geometry(node)),
        _weight_gradients(op, node, node.x, dy)[0] if node.wanted[1] else None,
        None,
        _channel_sums(op, node, dy) if any(node.wanted[3:]) else None,
    ]


def _batch_norm(
    op: GradientBuilder, node: Node, dy: ir.Value | None, *more: ir.Value | None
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


def _through_moments(
    op: GradientBuilder, node: Node, dmean: ir.Value, dvariance: ir.Value
) -> ir.Value:
    axes = list(range(op.rank(node.x)))
    del axes[-1 if node.attributes.get("channels_last") else 1]
    mean, dmean, dvariance = (op("Unsqueeze", v, axes) for v in (node.outputs[3], dmean, dvariance))
    spread = (node.x - mean) * (dvariance * 2.0)
    return (dmean + spread) / op.count(node.x, axes)


def _nearest(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    operands = (dy, op.shape(node.x), given_scales(op, node, 1))
    return [op("NearestInterpGrad", *operands, domain=DOMAIN, **node.attributes)]


OWN_RULES: dict[str, GradientRule] = {
    BATCH_NORM_MIXED.name: _batch_norm,
    CONV_DGRAD.name: _transposed,
    CONV_FPROP.name: _convolution,
    NEAREST_INTERP.name: _nearest,
}
