"""Col2Im and MaxUnpool. onnx.reference loops over the elements of both."""

import math

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


def col2im(call: Call) -> list[Array]:
    x, sizes, block = call.x, call.input(1), call.input(2)
    rank = len(sizes)
    strides, gaps = call.listed("strides", rank, 1), call.listed("dilations", rank, 1)
    before, after = np.reshape(call.listed("pads", 2 * rank, 0), (2, rank))
    padded = before + sizes + after
    counts = (padded - (block - 1) * gaps - 1) // strides + 1
    patches = x.reshape(len(x), x.shape[1] // math.prod(block), *block, *counts)
    y = np.zeros((*patches.shape[:2], *padded), x.dtype)
    for tap in np.ndindex(*block):
        starts = np.multiply(tap, gaps)
        y[:, :, *map(slice, starts, starts + counts * strides, strides)] += patches[:, :, *tap]
    return [y[:, :, *map(slice, before, before + sizes)]]


def max_unpool(call: Call) -> list[Array]:
    """Puts each element at its index. Of several with one index, the last stays.

    As in ORT and PyTorch, indices count through `output_shape`, since that is the shape of the
    tensor that MaxPool took them from. onnx.reference counts through a smaller one, and pads it.
    """
    x, shape = call.x, call.optional(2)
    if shape is None:
        kernel = call.attributes["kernel_shape"]
        strides = call.listed("strides", len(kernel), 1)
        pads = np.reshape(call.listed("pads", 2 * len(kernel), 0), (2, -1)).sum(0)
        shape = np.array([*x.shape[:2], *(np.subtract(x.shape[2:], 1) * strides + kernel - pads)])
    y = np.zeros(shape, x.dtype)
    y.put(call.input(1), x)
    return [y]
