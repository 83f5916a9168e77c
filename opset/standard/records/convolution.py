"""Conv and ConvTranspose.

Conversion maps nearly all of them onto our operators, which have rules of their own. These rules
serve the rest: more than three spatial axes, and paddings that depend on a dynamic size.
"""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.conv.problem import SAME_MODES
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, shape_rules
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.records.spatial.windows import Product, Windows, fold, listed, unfold
from ortgrad.opset.standard.reference import convolution


def _windows(op: GradientBuilder, node: Node, picture: ir.Value, result: ir.Value) -> list[Windows]:
    """Returns the windows on `picture`, of which there is one for each cell of `result`."""
    rank, axes = op.rank(node.x) - 2, []
    strides, gaps = listed(node, "strides", rank, 1), listed(node, "dilations", rank, 1)
    pads, extras = listed(node, "pads", rank, 0), listed(node, "output_padding", rank, 0)
    for axis, (stride, gap) in enumerate(zip(strides, gaps, strict=True)):
        size, taps, count = (
            op.shape(each, [2 + axis]) for each in (picture, node.input(1), result)
        )
        padding: ir.Value | int = pads[axis]
        if node["auto_pad"] in SAME_MODES or node["output_shape"]:
            total = op(
                "Max", (count - 1) * stride + (taps - 1) * gap + (1 + extras[axis]) - size, 0
            )
            padding = (total + int(node["auto_pad"] != "SAME_UPPER")) / 2
        axes.append(Windows(size, taps, count, stride, gap, padding))
    return axes


def _bias_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> ir.Value | None:
    return node.optional(2) and op.sum(dy, [0, *range(2, op.rank(node.x))], keepdims=0)


def _conv_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    axes, product = _windows(op, node, node.x, dy), Product(op, node.input(1), node["group"])
    dw = product.filter_gradient(dy, unfold(op, node.x, axes))
    return [fold(op, product.patch_gradient(dy), axes), dw, _bias_gradient(op, node, dy)]


def _conv_transpose_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    patches = unfold(op, dy, _windows(op, node, dy, node.x))
    product = Product(op, node.input(1), node["group"])
    dw = product.filter_gradient(node.x, patches)
    return [product.apply(patches, node.x), dw, _bias_gradient(op, node, dy)]


def _error(node: Evaluation) -> list[Array]:
    """Bounds a sum of products. Its terms can be alike only where the cells of X are."""
    w = node.input(1)

    def total(values: Array) -> Array:
        return node.run_with({0: widen(values), 1: np.ones(w.shape), 2: None})[0]

    terms = node.x.shape[1] // node["group"] * math.prod(w.shape[2:])
    return [roundoff_of_sums(node.x, terms + 1, total) * bounds.sizes(node)]


_layer = kind(
    Trait.CONTRACTS | Trait.WINDOWED,
    parameters={1: "weight", 2: "bias"},
    bound=Bound(_error, bounds.by_products),
    example={"X": (2, 4, 2, 3, 2, 2), "W": (4, 4, 2, 2, 1, 2)},
)

RECORDS = (
    _layer(
        "Conv", shape_rule=shape_rules.conv, gradient=_conv_gradient, reference=convolution.conv
    ),
    _layer(
        "ConvTranspose",
        shape_rule=shape_rules.conv_transpose,
        gradient=_conv_transpose_gradient,
        reference=convolution.conv_transpose,
    ),
)
