"""The experimental operators that ONNX dropped at opset 10."""

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call, Reference
from ortgrad.opset.standard.reference.contrib.activations import FUNCTIONS


def activation(name: str) -> Reference:
    function, parameters = FUNCTIONS[name]
    return lambda call: [function(call.x, *(call.attributes[each] for each in parameters))]


def image_scaler(call: Call) -> list[Array]:
    return [call.x * call.attributes["scale"] + np.reshape(call.attributes["bias"], (-1, 1, 1))]


def crop(call: Call) -> list[Array]:
    left, top, right, bottom = call.attributes["border"]
    inner = call.x.shape[2] - top - bottom, call.x.shape[3] - left - right
    height, width = call.attributes.get("scale") or inner
    return [call.x[:, :, top : top + height, left : left + width]]


def dynamic_slice(call: Call) -> list[Array]:
    cuts, axes = [slice(None)] * call.x.ndim, call.optional(3)
    for at, (start, end) in enumerate(zip(call.input(1), call.input(2), strict=True)):
        cuts[at if axes is None else axes[at]] = slice(start, end)
    return [call.x[*cuts]]
