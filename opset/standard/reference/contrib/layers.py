"""ORT's fused convolutions and matrix products."""

import dataclasses

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference import convolution
from ortgrad.opset.standard.reference.contrib.activations import activated, gelu_of, plus


def convolved(call: Call, x: Array, w: Array, z: Array | None) -> Array:
    (y,) = convolution.conv(dataclasses.replace(call, inputs=[x, w, call.optional(2)]))
    return activated(call, plus(y, z))


def conv(call: Call) -> list[Array]:
    return [convolved(call, call.x, call.input(1), call.optional(3))]


def nhwc_conv(call: Call) -> list[Array]:
    x, w = np.moveaxis(call.x, -1, 1), np.moveaxis(call.input(1), -1, 1)
    return [np.moveaxis(convolved(call, x, w, None), 1, -1)]


def nhwc_fused_conv(call: Call) -> list[Array]:
    z = None if call.optional(3) is None else np.moveaxis(call.input(3), -1, 1)
    return [np.moveaxis(convolved(call, np.moveaxis(call.x, -1, 1), call.input(1), z), 1, -1)]


def _product(call: Call) -> Array:
    factors = []
    for port, array in zip("AB", (call.x, call.input(1)), strict=True):
        if call.attributes.get(f"transBatch{port}"):
            array = np.moveaxis(array, 0, -2)
        swaps = call.attributes[f"trans{port}"] and array.ndim > 1
        factors.append(array.swapaxes(-1, -2) if swaps else array)
    return np.asarray(call.attributes["alpha"] * (factors[0] @ factors[1]))


def matmul(call: Call) -> list[Array]:
    return [_product(call)]


def gemm(call: Call) -> list[Array]:
    c, beta = call.optional(2), call.attributes["beta"]
    return [activated(call, plus(_product(call), None if c is None or beta == 0 else beta * c))]


def matmul_gelu(call: Call) -> list[Array]:
    return [gelu_of(call, plus(call.x @ call.input(1), call.optional(2)), "tanh")]
