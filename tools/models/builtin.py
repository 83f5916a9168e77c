"""Builds the models that `ortgrad validate` runs when it is given none.

Four are ordinary networks in standard ONNX. The others chain a forward operator with its gradients,
for the loss sum(Y²)/2, whose dY is Y. Channel counts are odd on purpose, to reach vector tails.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.ir.network import Network


def _block(
    net: Network,
    x: ir.Value,
    w_shape: tuple[int, ...],
    *,
    training: bool = False,
    **attributes: Any,
) -> ir.Value:
    """Adds a convolution that pads by half its filter, and a batch norm."""
    pads = [size // 2 for size in w_shape[2:]] * 2
    y = net("Conv", x, net.weights(*w_shape), pads=pads, **attributes)
    parameters = net.norm_parameters(w_shape[0])
    count = 3 if training else 1
    return net.several(count, "BatchNormalization", y, *parameters, training_mode=training)[0]


def _classify(net: Network, x: ir.Value, channels: int) -> onnx.ModelProto:
    features = net("Flatten", net("GlobalAveragePool", x))
    return net.finish(y=net("Gemm", features, net.weights(10, channels), transB=1))


def _upsample(net: Network, x: ir.Value, *scales: float, **attributes: Any) -> ir.Value:
    factors = net.constant("scales", np.array([1, 1, *scales], np.float32))
    return net("Resize", x, None, factors, mode="nearest", **attributes)


def residual() -> onnx.ModelProto:
    net = Network("residual")
    x = net("Relu", _block(net, net.input("x", ["N", 3, 32, 32]), (20, 3, 7, 7), strides=[2, 2]))
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs, stride in ((20, 20, 1), (20, 72, 2)):
        y = net("Relu", _block(net, x, (outputs, inputs, 3, 3), strides=[stride] * 2))
        if stride > 1:
            x = _block(net, x, (outputs, inputs, 1, 1), strides=[stride] * 2)
        x = net("Relu", net("Add", x, _block(net, y, (outputs, outputs, 3, 3))))
    return _classify(net, x, 72)


def unet() -> onnx.ModelProto:
    net = Network("unet")
    top = net("Relu", _block(net, net.input("x", ["N", 3, "H", "W"]), (9, 3, 3, 3), training=True))
    middle = net("Relu", _block(net, top, (17, 9, 3, 3), strides=[2, 2], training=True))
    pooled = net("MaxPool", middle, kernel_shape=[2, 2], strides=[2, 2])
    bottom = net("Relu", _block(net, pooled, (33, 17, 3, 3), training=True))
    raised = net(
        "ConvTranspose", bottom, net.weights(33, 17, 2, 2), net.weights(17), strides=[2, 2]
    )
    x = net(
        "Relu", _block(net, net("Concat", raised, middle, axis=1), (9, 34, 3, 3), training=True)
    )
    x = _upsample(net, x, 2, 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    x = net("Concat", x, top, axis=1)
    return net.finish(y=net("Conv", x, net.weights(2, 18, 1, 1), net.weights(2)))


def volume() -> onnx.ModelProto:
    net = Network("volume")
    x = net("Relu", _block(net, net.input("x", ["N", 1, 9, 12, 10]), (10, 1, 3, 3, 3)))
    x = net("Relu", _block(net, x, (19, 10, 3, 3, 3), strides=[1, 2, 2], training=True))
    x = _upsample(net, x, 1.5, 2, 2)
    return net.finish(y=net("Conv", x, net.weights(2, 19, 1, 3, 2), dilations=[1, 2, 1]))


def depthwise() -> onnx.ModelProto:
    net = Network("depthwise")
    stem = _block(net, net.input("x", ["N", 3, 24, 24]), (12, 3, 3, 3), strides=[2, 2])
    x = net("HardSwish", _block(net, stem, (42, 12, 1, 1)))
    x = net("HardSwish", _block(net, x, (42, 1, 5, 5), group=42))
    gate = net("Conv", net("GlobalAveragePool", x), net.weights(42, 42, 1, 1), net.weights(42))
    x = net("Mul", x, net("HardSigmoid", gate))
    x = net("Add", stem, _block(net, x, (12, 14, 1, 1), group=3))
    return _classify(net, net("Relu", _block(net, x, (24, 1, 3, 3), group=12, strides=[2, 2])), 24)


def conv_gradients() -> onnx.ModelProto:
    net, outputs = Network("conv_gradients"), {}
    variants: dict[str, tuple[list[int], list[int], dict[str, Any]]] = {
        "line": ([6, 41], [10, 3, 4], {"group": 2, "dilations": [2], "auto_pad": "SAME_LOWER"}),
        "plane": ([19, 13, 15], [21, 19, 3, 3], {"strides": [2, 1], "pads": [0, 1, 2, 1]}),
        "lanes": ([9, 11, 18], [18, 3, 3, 1], {"group": 18, "pads": [1] * 4, "channels_last": 1}),
        "cube": ([5, 7, 6, 3], [9, 2, 3, 3, 3], {"channels_last": 1, "mode": "convolution"}),
    }
    for name, (x_shape, w_shape, attributes) in variants.items():
        x, w = net.input(name, ["N", *x_shape]), net.weights(*w_shape)
        attributes["kernel_shape"] = w_shape[1:-1] if "channels_last" in attributes else w_shape[2:]
        y = net("ConvFprop", x, w, net.weights(w_shape[0]), **attributes)
        outputs[f"{name}_dx"] = net("ConvDgrad", y, w, net("Shape", x), **attributes)
        gradients = net.several(2, "ConvWgrad", y, x, **attributes)
        outputs[f"{name}_dw"], outputs[f"{name}_db"] = gradients
    return net.finish(**outputs)


def nearest_gradients() -> onnx.ModelProto:
    net, outputs = Network("nearest_gradients"), {}
    x = net.input("x", ["N", 5, 7, 18])
    for name, factors, coordinates, rounding in (
        ("double", [1, 1, 2, 2], "asymmetric", "floor"),
        ("uneven", [1, 1, 1.5, 0.7], "half_pixel", "round_prefer_floor"),
        ("channels_last", [1, 2.6, 3, 1], "align_corners", "round_prefer_ceil"),
    ):
        scales = net.constant("scales", np.array(factors, np.float32))
        attributes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        y = net("NearestInterp", x, scales, **attributes)
        outputs[f"{name}_dx"] = net("NearestInterpGrad", y, net("Shape", x), scales, **attributes)
    return net.finish(**outputs)


def batch_norm_gradients() -> onnx.ModelProto:
    net, outputs = Network("batch_norm_gradients"), {}
    x = net.input("x", ["N", 6, 9, 19])
    for name, training, last in (("batch", 1, 0), ("channels_last", 1, 1), ("frozen", 0, 0)):
        flags: dict[str, Any] = {"training_mode": training, "channels_last": last}
        parameters = net.norm_parameters(19 if last else 6)
        y, _, _, *saved = net.several(5, "BatchNormMixed", x, *parameters, **flags)
        # Batch statistics would cancel a dY of Y, so this loss is sum(Relu(Y)²)/2.
        dy = net("Relu", y)
        gradients = net.several(3, "BatchNormMixedGrad", dy, x, parameters[0], *saved, **flags)
        outputs[f"{name}_dx"], outputs[f"{name}_dscale"], outputs[f"{name}_db"] = gradients
    return net.finish(**outputs)


BUILTIN_MODELS: dict[str, Callable[[], onnx.ModelProto]] = {
    build.__name__: build
    for build in (
        residual,
        unet,
        volume,
        depthwise,
        conv_gradients,
        nearest_gradients,
        batch_norm_gradients,
    )
}
