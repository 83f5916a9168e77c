"""DeformConv: a convolution whose taps each read the picture at a learned offset."""

import onnx_ir as ir

from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import to_first, to_last
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.spatial import sampling
from ortgrad.opset.standard.records.spatial.sampling import Samples
from ortgrad.opset.standard.records.spatial.windows import Product, counting, listed
from ortgrad.opset.standard.reference.spatial import deform_conv
from ortgrad.opset.standard.shape_rules import Inputs, Shapes


def _gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Differentiates the product, and then the samples.

    Each offset group of each example counts as a picture of its own, and has a place for each tap
    and output: `[picture, taps..., outputs...]`.
    """
    x, w, offset, mask = node.x, node.input(1), node.input(2), node.optional(4)
    rank, splits = op.rank(x) - 2, node["offset_group"]
    spatial = range(2, rank + 2)
    count, channels = op.shape(x, [0]) * splits, op.shape(x, [1]) / splits
    kernel, outs = op.shape(w, spatial), op.shape(offset, spatial)

    def reshaped(value: ir.Value, *rest: ir.Value | list[int]) -> ir.Value:
        return op("Reshape", value, op.concat(count, *rest), allowzero=1)

    offsets = reshaped(offset, kernel, [rank], outs)
    strides, gaps = listed(node, "strides", rank, 1), listed(node, "dilations", rank, 1)
    taps = []
    for axis, pad in enumerate(listed(node, "pads", rank, 0)[:rank]):
        tap = counting(op, op.shape(w, [2 + axis]), following=2 * rank - 1 - axis)
        window = counting(op, op.shape(offset, [2 + axis]), following=rank - 1 - axis)
        regular = op.cast(tap * gaps[axis] + window * strides[axis] - pad, op.float_type)
        taps.append(sampling.linear_taps(op, regular + op("Gather", offsets, axis, axis=1 + rank)))
    pictures = reshaped(x, channels, op.shape(x, spatial))
    samples = Samples(op, pictures, counting(op, count, following=2 * rank), taps, sampling.zeros)

    product, values, dmask = Product(op, w, node["group"]), samples.values(), None
    dvalues = reshaped(product.patch_gradient(dy), channels, kernel, outs)
    dvalues = op.transpose(dvalues, to_last(2 * rank + 2))
    if mask is not None:
        dmask = op.reshape_like(op.sum(dvalues * values, [-1]), mask)
        gains = reshaped(mask, kernel, outs, [1])
        values, dvalues = values * gains, dvalues * gains
    dplaces = [op("Unsqueeze", each, [1 + rank]) for each in samples.place_gradients(dvalues)]
    return [
        op.reshape_like(samples.picture_gradient(dvalues), x),
        product.filter_gradient(dy, op.transpose(values, to_first(2 * rank + 2))),
        op.reshape_like(op("Concat", *dplaces, axis=1 + rank), offset),
        node.optional(3) and op.sum(dy, [0, *spatial], keepdims=0),
        dmask,
    ]


def _shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    x, w, offset = (each.shape for each in inputs[:3])
    return [(x[0], w[0], *offset[2:])]


def _mixes(attributes: Attributes, inputs: Inputs, index: int) -> range:
    """Keeps the examples apart in X, the offsets and the mask."""
    return range(index % 2 == 0, len(inputs[index].shape))


RECORDS = (
    Record(
        "DeformConv",
        Trait.SPREADS_NAN | Trait.STAYS_WIDE,
        parameters={1: "weight", 3: "bias"},
        shape_rule=_shape,
        mixes=_mixes,
        gradient=_gradient,
        reference=deform_conv.deform_conv,
        bound=Bound(deform_conv.deform_conv_error, deform_conv.deform_conv_error),
        example={"W": (4, 4, 2, 2), "offset": (2, 8, 2, 3)},
    ),
)
