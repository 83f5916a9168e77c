"""ORT's NCHWc operators, in the block size that ORT uses on this machine."""

import dataclasses
import functools

import numpy as np
import onnx
import onnxruntime

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call, defaults
from ortgrad.opset.standard.reference import pooling
from ortgrad.opset.standard.reference.contrib.layers import convolved
from ortgrad.opset.standard.reference.spatial import resize
from ortgrad.opset.standard.schemas import schema_of

NCHWC = "com.microsoft.nchwc"

_RESIZE_OPSET = 19
_PROBE = f"""
<ir_version: 8, opset_import: ["": 17, "{NCHWC}": 1]>
probe (float[1, 4, 1, 1] x) => (float[1, block, 1, 1] y) {{ y = {NCHWC}.ReorderInput(x) }}
"""


@functools.cache
def block_size() -> int:
    """Returns the number of channels in a block, which ORT shows by padding four up to it."""
    require(schema_of("ReorderInput", 0, NCHWC) is not None, "ORT has no NCHWc kernels on this CPU")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})
    return int(y.shape[1])


def _planar(x: Array) -> Array:
    cut = x.reshape(len(x), x.shape[1] // block_size(), *x.shape[2:], block_size())
    return np.moveaxis(cut, -1, 2).reshape(x.shape)


def _blocked(x: Array) -> Array:
    cut = x.reshape(len(x), x.shape[1] // block_size(), block_size(), *x.shape[2:])
    return np.moveaxis(cut, 2, -1).reshape(x.shape)


def reorder_input(call: Call) -> list[Array]:
    x = np.moveaxis(call.x, -1, 1) if call.attributes["channels_last"] else call.x
    return [_blocked(np.pad(x, [(0, 0), (0, -x.shape[1] % block_size()), (0, 0), (0, 0)]))]


def reorder_output(call: Call) -> list[Array]:
    y = _planar(call.x)[:, : call.attributes["channels"]]
    return [np.moveaxis(y, 1, -1) if call.attributes["channels_last"] else y]


def conv(call: Call) -> list[Array]:
    w, z, block = call.input(1), call.optional(3), block_size()
    by_outputs = np.moveaxis(w.reshape(len(w) // block, -1, block), 2, 1).reshape(w.shape)
    is_picture = call.x.shape[1] < block
    w = by_outputs if w.shape[1] < block else _planar(by_outputs)
    x = call.x if is_picture else _planar(call.x)
    return [_blocked(convolved(call, x, w, None if z is None else _planar(z)))]


def average_pool(call: Call) -> list[Array]:
    return [_blocked(pooling.average(dataclasses.replace(call, inputs=[_planar(call.x)]))[0])]


def max_pool(call: Call) -> list[Array]:
    return [_blocked(pooling.largest(dataclasses.replace(call, inputs=[_planar(call.x)]))[0])]


def global_average_pool(call: Call) -> list[Array]:
    return [_planar(call.x).mean((2, 3), keepdims=True)]


def global_max_pool(call: Call) -> list[Array]:
    return [_planar(call.x).max((2, 3), keepdims=True)]


def upsample(call: Call) -> list[Array]:
    settings = call.pick("mode", "coordinate_transformation_mode") | {"nearest_mode": "floor"}
    inputs = [_planar(call.x), None, np.array(call.attributes["scales"], np.float64)]
    attributes = {**defaults("Resize", _RESIZE_OPSET), **settings}
    standard = dataclasses.replace(call, attributes=attributes, inputs=inputs, opset=_RESIZE_OPSET)
    return [_blocked(resize.resize(standard)[0])]
