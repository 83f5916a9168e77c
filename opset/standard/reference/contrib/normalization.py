"""ORT's fused normalisations."""

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.contrib.activations import FUNCTIONS, plus


def _inverse_root(call: Call, square: Array) -> Array:
    return np.asarray(1 / np.sqrt(square + call.attributes["epsilon"]))


def _layer_norm(call: Call, x: Array, scale: Array, shift: Array | None) -> list[Array]:
    mean = x.mean(-1, keepdims=True)
    inverse = _inverse_root(call, x.var(-1, keepdims=True))
    return [plus((x - mean) * inverse * scale, shift), mean, inverse]


def rms_norm(call: Call) -> list[Array]:
    axes = tuple(range(call.x.ndim)[call.attributes["axis"] :])
    inverse = _inverse_root(call, np.square(call.x).mean(axes, keepdims=True))
    return [call.x * inverse * call.input(1), inverse]


def skip_layer_norm(call: Call) -> list[Array]:
    total = plus(call.x, call.input(1), call.optional(4))
    return [*_layer_norm(call, total, call.input(2), call.optional(3)), total]


def skip_rms_norm(call: Call) -> list[Array]:
    total = plus(call.x, call.input(1), call.optional(3))
    inverse = _inverse_root(call, np.square(total).mean(-1, keepdims=True))
    return [total * inverse * call.input(2), np.zeros_like(inverse), inverse, total]


def embed_layer_norm(call: Call) -> list[Array]:
    ids, segments, mask, places = (call.x, *map(call.optional, (1, 7, 8)))
    total = (
        call.input(2)[ids] + call.input(3)[np.arange(ids.shape[1]) if places is None else places]
    )
    total = plus(total, None if segments is None else call.input(4)[segments])
    counts = np.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    y = _layer_norm(call, total, call.input(5), call.input(6))[0]
    return [y, counts.astype(np.int32), total]


def _group_norm(call: Call, x: Array) -> Array:
    axis = -1 if call.attributes["channels_last"] else 1
    planes = np.moveaxis(x, axis, 1)
    rows = planes.reshape(len(x), call.attributes["groups"], -1)
    rows = (rows - rows.mean(2, keepdims=True)) * _inverse_root(call, rows.var(2, keepdims=True))
    y = np.moveaxis(rows.reshape(planes.shape), 1, -1) * call.input(1) + call.input(2)
    return np.moveaxis(FUNCTIONS["Silu" if call.attributes["activation"] else ""][0](y), -1, axis)


def group_norm(call: Call) -> list[Array]:
    return [_group_norm(call, call.x)]


def skip_group_norm(call: Call) -> list[Array]:
    require(call.attributes["channels_last"], "ORT defines its sum only for channels-last data")
    skip = call.input(3)
    total = plus(call.x, skip[:, None, None] if skip.ndim == 2 else skip, call.optional(4))
    return [_group_norm(call, total), total]
