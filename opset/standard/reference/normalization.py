"""The normalisations, and the softmax family.

onnx.reference computes several of them in float32, blends the batch's statistics into batch norm's
inference at opsets 9 to 13, and gives Softmax the meaning of opset 13 in older models too.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call, Reference

_FIRST_OPSET_WITH_MVN = 9
_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13
FIRST_OPSET_WITH_TRAINING_MODE = 14
_MVN_EPSILON = 1e-9  # Before it was an attribute, the operator's function body fixed it.


def _moments(x: Array, axes: Iterable[int]) -> tuple[Array, Array]:
    axes = tuple(axes)
    count = math.prod(x.shape[axis] for axis in axes)
    mean = x.sum(axes, keepdims=True) / count
    return mean, np.square(x - mean).sum(axes, keepdims=True) / count


def _by_channel(values: Array, x: Array) -> Array:
    """Returns a parameter in a shape that broadcasts against X from axis 1 on."""
    return values.reshape(*values.shape, *[1] * (x.ndim - 1 - values.ndim))


def batch_norm(call: Call) -> list[Array]:
    x = call.x
    scale, bias, mean, variance = (_by_channel(call.input(index), x) for index in range(1, 5))
    # Before there was `training_mode`, a node asked for it by having more outputs.
    old = call.opset < FIRST_OPSET_WITH_TRAINING_MODE
    statistics = []
    if call.outputs > 1 if old else call.attributes["training_mode"]:
        kept, shape = call.attributes["momentum"], call.input(3).shape
        mean, variance = _moments(x, [0, *range(1 + len(shape), x.ndim)])
        for index, fresh in ((3, mean), (4, variance)):
            statistics.append(call.input(index) * kept + fresh.reshape(shape) * (1 - kept))
    inv_std = 1 / np.sqrt(variance + call.attributes["epsilon"])
    # ONNX leaves open what the old `saved_var` holds. ORT and cuDNN save the inverse deviation.
    return [(x - mean) * inv_std * scale + bias, *statistics, mean.ravel(), inv_std.ravel()]


def group_norm(call: Call) -> list[Array]:
    """Normalises groups of channels. Parameters are by channel or, before opset 21, by group."""
    x, channels = call.x, call.x.shape[1]
    groups = int(call.attributes.get("num_groups") or channels)
    rows = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    mean, variance = _moments(rows, [2])
    normal = ((rows - mean) / np.sqrt(variance + call.attributes["epsilon"])).reshape(x.shape)
    scale, bias = (np.repeat(call.input(i), channels // call.input(i).size) for i in (1, 2))
    return [normal * _by_channel(scale, x) + _by_channel(bias, x)]


def _trailing_axes(call: Call) -> range:
    return range(call.attributes["axis"] % call.x.ndim, call.x.ndim)


def layer_norm(call: Call) -> list[Array]:
    mean, variance = _moments(call.x, _trailing_axes(call))
    inv_std, bias = 1 / np.sqrt(variance + call.attributes["epsilon"]), call.optional(2)
    y = (call.x - mean) * inv_std * call.input(1)
    return [y if bias is None else y + bias, mean, inv_std]


def rms_norm(call: Call) -> list[Array]:
    square, _ = _moments(np.square(call.x), _trailing_axes(call))
    return [call.x / np.sqrt(square + call.attributes["epsilon"]) * call.input(1)]


def mean_variance_norm(call: Call) -> list[Array]:
    require(call.opset >= _FIRST_OPSET_WITH_MVN, "before opset 9, ONNX does not define it")
    mean, variance = _moments(call.x, call.attributes["axes"])
    return [(call.x - mean) / (np.sqrt(variance) + call.attributes.get("epsilon", _MVN_EPSILON))]


def lp_norm(call: Call) -> list[Array]:
    norm = np.linalg.norm(call.x, call.attributes["p"], call.attributes["axis"], keepdims=True)
    return [call.x / np.where(norm == 0, 1, norm)]


def lrn(call: Call) -> list[Array]:
    return [call.x / lrn_divisor(call, np.square(call.x)) ** call.attributes["beta"]]


def lrn_divisor(call: Call, squares: Array) -> Array:
    """Returns what LRN raises to the power beta. Each sum is over a window of channels."""
    size, pads = call.attributes["size"], [(0, 0)] * squares.ndim
    pads[1] = (size - 1) // 2, size // 2
    sums = np.lib.stride_tricks.sliding_window_view(np.pad(squares, pads), size, 1).sum(-1)
    return np.asarray(call.attributes["bias"] + call.attributes["alpha"] / size * sums)


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def hardmax(x: Array, axis: int) -> Array:
    y = np.zeros(x.shape)
    if x.size:
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
    return y


def along_axis(function: Callable[[Array, int], Array]) -> Reference:
    """Applies a function to each row. Before opset 13, a row spans `axis` and all axes after it."""

    def reference(call: Call) -> list[Array]:
        x, axis = call.x, call.attributes["axis"]
        if call.opset >= _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
            return [function(x, axis)]
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return [function(rows, 1).reshape(x.shape)]

    return reference
