"""Finds the convolutions into which an exporter has folded a batch norm."""

import re
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import has_one_use, operand, operands, optional, reachable
from ortgrad.opset.conv.operators import CONV_DGRAD
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import (
    attributes_of,
    has_trait,
    operator_of,
    parameter_roles,
    read_inputs,
)
from ortgrad.opset.core.traits import Trait

# What PyTorch's two exporters, ORT's optimizer and tf2onnx call a folded weight or its result.
_FOLDED_WEIGHT = re.compile(r"onnx::Conv_\d+(_quantized)?|.*ConvBnFusion.*|.*fused_bn.*")
_FOLDED_BIAS = re.compile(r".*weight_bias(_quantized)?")
_FOLDED_OUTPUT = re.compile(r"getitem(_\d+)?")
# Folding multiplies each filter by its channel's gain, so the filters of a layer come to differ in
# size. The median spread was 0.29 to 0.43 in five pretrained networks after folding, and 0.04 to
# 0.14 in four without it.
_FOLDED_SPREAD = 0.22
_FEWEST_LAYERS = 8  # The median of fewer tells too little.


def folded_convolutions(model: ir.Model, parameters: Container[str]) -> list[ir.Node]:
    """Returns the convolutions that seem to hold a folded batch norm, in a loaded model.

    The exporter's names decide. If they show nothing, the sizes of the filters do, and then every
    convolution counts that is neither a last layer nor applied to pooled features.
    """
    bare = [node for node in model.graph if _is_candidate(node, parameters)]
    casts = any(has_trait(node, Trait.CASTS) for node in model.graph)
    if named := [node for node in bare if _has_folded_names(node, casts)]:
        return named
    hidden = _before_a_layer(model, parameters)
    bare = [n for n in bare if n in hidden and bias_of(n) and _is_an_image(n.outputs[0])]
    spreads = [spread for node in bare if (spread := _spread(node)) is not None]
    return bare if len(spreads) >= _FEWEST_LAYERS and np.median(spreads) > _FOLDED_SPREAD else []


def bias_port(convolution: ir.Node) -> int:
    return next(i for i, role in parameter_roles(convolution).items() if role == "bias")


def bias_of(convolution: ir.Node) -> ir.Value | None:
    return optional(convolution, bias_port(convolution))


def readers_of(weight: ir.Value) -> list[ir.Node]:
    """Returns the nodes that read a weight's elements, and not only its shape or type."""
    return [node for node, index in weight.uses() if index < len(read_inputs(node))]


def channel_axis(convolution: ir.Node) -> int:
    """Returns the axis of the filter that runs over the output's channels."""
    if convolution.op_type != "ConvTranspose" and operator_of(convolution) is not CONV_DGRAD:
        return 0
    return -1 if attributes_of(convolution).get("channels_last") else 1


def filter_sizes(weight: Array, axis: int) -> Array:
    """Returns the root mean square of each output channel's filter."""
    rows = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
    return np.asarray(np.sqrt(np.square(rows, dtype=np.float64).mean(1)))


def _is_candidate(node: ir.Node, parameters: Container[str]) -> bool:
    """Whether a node is a convolution that has no norm, and has parameters of its own."""
    if not (has_trait(node, Trait.CONTRACTS) and has_trait(node, Trait.WINDOWED)):
        return False
    if parameter_roles(node).get(1) != "weight" or optional(node, 1) is None:
        return False
    if channel_axis(node) != 0 and attributes_of(node).get("group", 1) != 1:
        return False
    weight, bias = operand(node, 1), bias_of(node)
    owns_filter = weight.name in parameters and readers_of(weight) == [node]
    owns_bias = bias is None or (bias.name in parameters and has_one_use(bias))
    normalised = any(has_trait(user, Trait.NORMALIZES) for user in node.successors())
    return owns_filter and owns_bias and not normalised


def _has_folded_names(convolution: ir.Node, casts: bool) -> bool:
    weight, bias = operand(convolution, 1), bias_of(convolution)
    if _FOLDED_OUTPUT.fullmatch(convolution.outputs[0].name or ""):
        return True
    # Under autocast the older exporter names every cast weight so, but those are not float32.
    if bias is None or (casts and weight.dtype != ir.DataType.FLOAT):
        return False
    both = all(_FOLDED_WEIGHT.fullmatch(value.name or "") for value in (weight, bias))
    return both or _FOLDED_BIAS.fullmatch(bias.name or "") is not None


def _before_a_layer(model: ir.Model, parameters: Container[str]) -> set[ir.Node]:
    """Returns the nodes whose results go on into a product with a parameter."""
    layers = (
        node
        for node in model.graph
        if has_trait(node, Trait.CONTRACTS) and any(v.name in parameters for v in operands(node))
    )
    sources = [source for layer in layers for source in layer.predecessors()]
    return reachable(sources, ir.Node.predecessors)


def _is_an_image(value: ir.Value) -> bool:
    shape = shape_of(value) or ()
    return len(shape) >= 4 and any(size != 1 for size in shape[2:])


def _spread(convolution: ir.Node) -> float | None:
    """Returns the deviation of the logarithms of the filters' sizes, beyond what chance gives.

    It is taken from quantiles, so that a few dead filters do not count. Filters of one weight, as
    in RepViT, have none: they are gains, and differ widely whether or not a norm was folded.
    """
    tensor = operand(convolution, 1).const_value
    assert tensor is not None
    sizes = filter_sizes(tensor_array(tensor), channel_axis(convolution))
    if len(sizes) == tensor.size:
        return None
    if not sizes.any():
        return 0.0
    low, high = np.percentile(np.log(sizes[sizes > 0]), [16, 84])
    by_chance = len(sizes) / (2 * tensor.size)
    return float(np.sqrt(max(((high - low) / 2) ** 2 - by_chance, 0)))
