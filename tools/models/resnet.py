"""Builds ResNet-18 with seeded weights, so that the usual benchmark needs no download."""

import onnx
import onnx_ir as ir

from ortgrad.graphs.ir.network import Network


def resnet18(*, width: int = 64, image: int = 224, classes: int = 1000) -> onnx.ModelProto:
    net = Network("resnet18")

    def layer(x: ir.Value, inputs: int, outputs: int, size: int, stride: int = 1) -> ir.Value:
        w = net.weights(outputs, inputs, size, size)
        y = net("Conv", x, w, strides=[stride] * 2, pads=[size // 2] * 4)
        return net("BatchNormalization", y, *net.norm_parameters(outputs))

    x = net("Relu", layer(net.input("x", ["N", 3, image, image]), 3, width, 7, stride=2))
    x = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inputs = width
    for outputs in (width * factor for factor in (1, 1, 2, 2, 4, 4, 8, 8)):
        stride = outputs // inputs
        y = layer(net("Relu", layer(x, inputs, outputs, 3, stride)), outputs, outputs, 3)
        x = net("Relu", net("Add", y, x if stride == 1 else layer(x, inputs, outputs, 1, stride)))
        inputs = outputs
    features = net("Flatten", net("GlobalAveragePool", x))
    head = net.weights(classes, inputs), net.weights(classes)
    return net.finish(y=net("Gemm", features, *head, transB=1))
