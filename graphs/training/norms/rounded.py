"""Restores a batch norm behind a convolution whose folded filter is quantised.

The file can only store the folded filter, so that is the one to round:

    z = Conv(x, round(W · g)) + round(b - mean · g)
    y = BatchNorm((z - (b - mean · g)) / g)

With running statistics y equals z, which is what the written model computes.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands, reachable
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.marks import is_quantizer
from ortgrad.opset.core.table import attributes_of, has_trait
from ortgrad.opset.core.traits import Trait


def convolution_behind_rounding(weight: ir.Value) -> ir.Node | None:
    """Returns the convolution that reads a filter once it is rounded, or None if it is not."""

    def onwards(node: ir.Node) -> list[ir.Node]:
        uses = node.outputs[0].uses() if is_quantizer(node) else ()
        return [user for user, index in uses if index == 0 or not is_quantizer(user)]

    nodes = reachable(filter(is_quantizer, weight.consumers()), onwards)
    layers = (node for node in nodes if has_trait(node, Trait.CONTRACTS))
    return next(layers, None)


def fold_before_rounding(
    op: Builder, convolution: ir.Node, weight: ir.Value, along_filter: list[int], norm: ir.Node
) -> None:
    """Gives the filter's and the bias's users the folded tensors, and the norm its unfolded input.

    The nodes that `op` adds are not yet in order.
    """
    z, scale, bias, mean, variance = operands(norm)
    readers = {
        value: [use for use in value.uses() if use.node is not norm] for value in (weight, bias)
    }
    last = attributes_of(convolution).get("channels_last")
    along_result = [-1] if last else [-1, *[1] * (len(along_filter) - 2)]
    with op.arithmetic():
        gain = scale / op("Sqrt", variance + attributes_of(norm)["epsilon"])
        folded = {weight: weight * op("Reshape", gain, along_filter), bias: bias - mean * gain}
        shift, divisor = (op("Reshape", each, along_result) for each in (folded[bias], gain))
        norm.replace_input_with(0, (z - shift) / divisor)
    for value, uses in readers.items():
        for node, index in uses:
            node.replace_input_with(index, folded[value])
