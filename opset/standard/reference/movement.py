"""Flatten, Slice, Squeeze and Unsqueeze.

onnx.reference clamps a backward slice as NumPy does, in old opsets takes axes one at a time, and
cannot flatten an empty tensor.
"""

import math

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


def _integers(call: Call, name: str, index: int) -> list[int] | None:
    """Returns a list that old opsets hold in an attribute, and later ones in an input."""
    given = call.attributes.get(name, call.optional(index))
    return None if given is None else [int(item) for item in np.ravel(given)]


def flatten(call: Call) -> list[Array]:
    shape, axis = call.x.shape, call.attributes["axis"]
    return [call.x.reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))]


def slice_(call: Call) -> list[Array]:
    starts, ends = _integers(call, "starts", 1) or [], _integers(call, "ends", 2) or []
    axes = _integers(call, "axes", 3) or range(len(starts))
    steps = _integers(call, "steps", 4) or [1] * len(starts)
    parts = [slice(None)] * call.x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        parts[axis] = slice(max(start, -call.x.shape[axis]), end, step)
    return [call.x[*parts]]


def squeeze(call: Call) -> list[Array]:
    axes = _integers(call, "axes", 1)
    require(
        axes != [] or 1 not in call.x.shape, "ONNX does not say what an empty list of axes means"
    )
    return [call.x.squeeze(None if axes is None else tuple(axes))]


def unsqueeze(call: Call) -> list[Array]:
    return [np.expand_dims(call.x, _integers(call, "axes", 1) or ())]
