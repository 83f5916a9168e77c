"""Activations. onnx.reference rounds Erf to float32, also in Gelu, and has no scalar Softsign."""

import math

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


def _erf(x: Array) -> Array:
    require(x.dtype.kind == "f", "ONNX does not say how it rounds to integers")
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape)


def gelu(call: Call) -> list[Array]:
    x = call.x
    if call.attributes["approximate"] == "tanh":
        gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    else:
        gate = _erf(x / math.sqrt(2))
    return [x * (1 + gate) / 2]


def erf(call: Call) -> list[Array]:
    return [_erf(call.x)]
