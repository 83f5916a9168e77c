"""Operators that put the cells of a picture into a larger or a smaller one."""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, mixing, shape_rules
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.spatial.windows import Windows, counting, listed, unfold
from ortgrad.opset.standard.reference.spatial import patches
from ortgrad.opset.standard.shape_rules import Inputs, Shapes


def _col2im_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    rank = op.rank(node.y) - 2
    strides, gaps = listed(node, "strides", rank, 1), listed(node, "dilations", rank, 1)
    pads, axes = listed(node, "pads", 2 * rank, 0), []
    for axis, (stride, gap) in enumerate(zip(strides, gaps, strict=True)):
        size, taps = (op("Gather", node.input(index), [axis]) for index in (1, 2))
        count = (size + sum(pads[axis::rank]) - (taps - 1) * gap - 1) / stride + 1
        axes.append(Windows(size, taps, count, stride, gap, pads[axis]))
    return [op.reshape_like(unfold(op, dy, axes), node.x)]


def _col2im_shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    (n, rows, _), image, block = (
        inputs[0].shape,
        *(
            shape_rules.listed(attributes, name, inputs, index)
            for index, name in enumerate(("image_shape", "block_shape"), 1)
        ),
    )
    static = all(isinstance(size, int) for size in block)
    return [(n, rows // math.prod(block) if static else None, *image)]


def _max_unpool_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Gives dY to the last element with each index, since that one overwrote the others."""
    indices, dy = (op("Reshape", each, [-1]) for each in (node.input(1), dy))
    numbers = counting(op, op("Shape", indices))
    last = op(
        "ScatterElements", op("Expand", 0, op("Shape", dy)), indices, numbers, reduction="max"
    )
    stays = op("Equal", op("Gather", last, indices), numbers)
    return [op.reshape_like(op("Where", stays, op("Gather", dy, indices), 0.0), node.x)]


def _max_unpool_shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    if (given := shape_rules.listed(attributes, "output_shape", inputs, 2)) != ():
        return [given or (None,) * len(inputs[0].shape)]
    # It undoes the windows of a pool as a transposed convolution does.
    x = inputs[0]
    (full,) = shape_rules.conv_transpose(attributes, [x, x])
    return [full and (*x.shape[:2], *full[2:])]


def _center_crop_pad_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [op("CenterCropPad", dy, op.shape(node.x))]


RECORDS = (
    Record(
        "CenterCropPad",
        Trait.MOVES_DATA,
        data=1,
        mixes=mixing.nothing,
        gradient=_center_crop_pad_gradient,
        example={"shape": [2, 5], "axes": [1, 3]},
    ),
    Record(
        "Col2Im",
        Trait.SUMS,
        data=1,
        shape_rule=_col2im_shape,
        mixes=mixing.all_but_batch,
        gradient=_col2im_gradient,
        reference=patches.col2im,
        bound=bounds.sums(lambda node: int(node.input(2).prod())),
        example={"input": (2, 8, 6), "image_shape": [3, 4], "block_shape": [2, 2]},
    ),
    Record(
        "MaxUnpool",
        Trait.MOVES_DATA,
        data=1,
        shape_rule=_max_unpool_shape,
        gradient=_max_unpool_gradient,
        reference=patches.max_unpool,
        example={"X": (1, 2, 2), "I": np.array([[[1, 1], [3, 5]]]), "kernel_shape": [2]},
    ),
)
