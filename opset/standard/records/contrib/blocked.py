"""The NCHWc operators, which ORT's highest level of optimisation writes for the CPU at hand.

Their tensors declare the shape (N, C, H, W), but hold (N, C/b, H, W, b). No file records the block
size b, so these records mean what ORT computes on this machine. That is enough to judge a run. It
is not enough to train: the weights of a file from another machine would be read in the wrong order.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.records.contrib.layers import convolved
from ortgrad.opset.standard.records.contrib.parts import channels_first, channels_last, fixed_size
from ortgrad.opset.standard.reference.contrib import blocked
from ortgrad.opset.standard.reference.contrib.blocked import NCHWC, block_size

_RESIDUAL = 3


def _planar(op: Builder, x: ir.Value) -> ir.Value:
    blocks = fixed_size(op, x, 1) // block_size()
    cut = op("Reshape", x, op.concat([0, blocks], op.shape(x, [2, 3]), [block_size()]))
    return op("Reshape", op.transpose(cut, [0, 1, 4, 2, 3]), op.shape(x))


def _blocked(op: Builder, x: ir.Value) -> ir.Value:
    blocks = fixed_size(op, x, 1) // block_size()
    cut = op("Reshape", x, op.concat([0, blocks, block_size()], op.shape(x, [2, 3])))
    return op("Reshape", op.transpose(cut, [0, 1, 3, 4, 2]), op.shape(x))


def _reorder_input(op: Builder, node: Node) -> ir.Value:
    """Fills up the last block with zeros."""
    x = channels_first(op, node.x) if node["channels_last"] else node.x
    if missing := -fixed_size(op, x, 1) % block_size():
        x = op("Pad", x, [0, 0, 0, 0, 0, missing, 0, 0])
    return _blocked(op, x)


def _reorder_output(op: Builder, node: Node) -> ir.Value:
    y = op("Slice", _planar(op, node.x), [0], [node["channels"]], [1])
    return channels_last(op, y) if node["channels_last"] else y


def _conv(op: Builder, node: Node) -> ir.Value:
    """The filter is blocked by its outputs, and also by its inputs if a group has a block of them.

    An input of less than one block, such as a picture, is read as it is.
    """
    w, z, block = node.input(1), node.optional(_RESIDUAL), block_size()
    outputs, inputs, height, width = (fixed_size(op, w, axis) for axis in range(4))
    inner = block if inputs >= block else 1
    cut = op("Reshape", w, [outputs // block, inputs // inner, height, width, inner, block])
    w = op("Reshape", op.transpose(cut, [0, 5, 1, 4, 2, 3]), op.shape(w))
    x = node.x if inputs * node["group"] < block else _planar(op, node.x)
    return _blocked(op, convolved(op, node, x, w, z and _planar(op, z)))


def _pool(op: Builder, node: Node) -> ir.Value:
    return _blocked(op, op(node.source.op_type, _planar(op, node.x), **node.attributes))


def _upsample(op: Builder, node: Node) -> ir.Value:
    settings = {name: node[name] for name in ("mode", "coordinate_transformation_mode")}
    scales = np.array(node["scales"], np.float32)
    y = op("Resize", _planar(op, node.x), None, scales, nearest_mode="floor", **settings)
    return _blocked(op, y)


def _mixes(attributes: Attributes, inputs: shape_rules.Inputs, index: int) -> Collection[int]:
    """A convolution's residual holds the examples as its first input does."""
    return mixing.all_but_batch(attributes, inputs, 0 if index == _RESIDUAL else index)


_nchwc = kind(Trait.BLOCKED, domain=NCHWC, mixes=_mixes)

RECORDS = (
    _nchwc("ReorderInput", decomposition=_reorder_input, reference=blocked.reorder_input),
    _nchwc(
        "ReorderOutput",
        Trait.MOVES_DATA,
        decomposition=_reorder_output,
        reference=blocked.reorder_output,
    ),
    _nchwc(
        "Conv",
        parameters={1: "weight", 2: "bias"},
        shape_rule=shape_rules.conv,
        decomposition=_conv,
        reference=blocked.conv,
    ),
    _nchwc("Upsample", decomposition=_upsample, reference=blocked.upsample),
    _nchwc("AveragePool", decomposition=_pool, reference=blocked.average_pool),
    _nchwc("MaxPool", decomposition=_pool, reference=blocked.max_pool),
    _nchwc("GlobalAveragePool", decomposition=_pool, reference=blocked.global_average_pool),
    _nchwc("GlobalMaxPool", decomposition=_pool, reference=blocked.global_max_pool),
)
