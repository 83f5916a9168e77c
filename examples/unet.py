"""Builds a small U-Net with random weights, as standard ONNX, for the examples to train."""

import math

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WIDTHS = (16, 32, 64)


def build_unet(random, classes=None):
    """It scores `classes` at each pixel, or else adds a correction to its input.

    The input's sides must be multiples of 4.
    """
    nodes, weights = [], {"scales": np.array([1, 1, 2, 2]), "grey": np.array(0.5)}

    def add(op_type, name, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def weight(name, array):
        weights[name] = array
        return name

    def conv(name, x, channels, width, gain=2):
        w = random.normal(0, math.sqrt(gain / (9 * channels)), (width, channels, 3, 3))
        return add("Conv", name, x, weight(f"{name}.weight", w), pads=[1] * 4)

    def block(name, x, channels, width):
        for layer, fan_in in ((f"{name}.0", channels), (f"{name}.1", width)):
            starts = {"scale": 1, "shift": 0, "mean": 0, "var": 1}
            norm = [weight(f"{layer}.{part}", np.full(width, v)) for part, v in starts.items()]
            x = add("BatchNormalization", f"{layer}.norm", conv(layer, x, fan_in, width), *norm)
            x = add("Relu", f"{layer}.relu", x)
        return x

    skips = [block("down0", add("Sub", "centred", "x", "grey"), 3, WIDTHS[0])]
    for level in (1, 2):
        x = add("MaxPool", f"pool{level}", skips[-1], kernel_shape=[2, 2], strides=[2, 2])
        skips.append(block(f"down{level}", x, WIDTHS[level - 1], WIDTHS[level]))
    x = skips[2]
    for level in (1, 0):
        x = add("Resize", f"resize{level}", x, "", "scales", mode="nearest")
        x = add("Concat", f"join{level}", skips[level], x, axis=1)
        x = block(f"up{level}", x, WIDTHS[level] + WIDTHS[level + 1], WIDTHS[level])
    if classes is None:
        add("Add", "y", "x", conv("correction", x, WIDTHS[0], 3, gain=0))
    else:
        conv("y", x, WIDTHS[0], classes, gain=1)

    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", channels, "H", "W"])]
        for name, channels in (("x", 3), ("y", classes or 3))
    ]
    tensors = [numpy_helper.from_array(a.astype(np.float32), name) for name, a in weights.items()]
    graph = helper.make_graph(nodes, "unet", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
