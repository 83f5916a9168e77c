"""The standard operators that are computed at load time. ORT folds whatever else is constant.

Those that only move data also work on lists of sizes that hold names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files import tensor_array
from ortgrad.opset.numerics import Array
from ortgrad.opset.operator import READABLE_TYPES, Attributes

# Larger results would cost more to store than to compute.
_LARGEST_FILL = 2**14


def _listed(attributes: Attributes, name: str, given: Array | None) -> list[int]:
    """Later opsets turned several attributes into inputs."""
    return list(attributes.get(name, ()) if given is None else given.tolist())


def _slice(attributes: Attributes, x: Array, *rest: Array | None) -> Array:
    names, given = ("starts", "ends", "axes", "steps"), (*rest, None, None, None, None)
    starts, ends, axes, steps = map(_listed, [attributes] * 4, names, given)
    index, count = [slice(None)] * x.ndim, len(starts)
    for start, end, axis, step in zip(
        starts, ends, axes or range(count), steps or [1] * count, strict=True
    ):
        if step < 0:
            raise ValueError("Python clamps a backward slice in another way")
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _reshape(attributes: Attributes, x: Array, shape: Array) -> Array:
    copies = not attributes.get("allowzero")
    return x.reshape([x.shape[i] if copies and n == 0 else n for i, n in enumerate(shape.tolist())])


def _expand(attributes: Attributes, x: Array, shape: Array) -> Array:
    full = np.broadcast_shapes(x.shape, tuple(shape.tolist()))
    if math.prod(full) > max(_LARGEST_FILL, x.size):
        raise ValueError("too large")
    return np.broadcast_to(x, full)


def _fill(attributes: Attributes, shape: Array) -> Array:
    value = tensor_array(attributes["value"]) if "value" in attributes else np.zeros(1, np.float32)
    return _expand(attributes, value.reshape(()), shape)


def _cast(attributes: Attributes, x: Array) -> Array:
    source, target = ir.DataType.from_numpy(x.dtype), ir.DataType(attributes["to"])
    if source not in READABLE_TYPES or target not in READABLE_TYPES:
        raise TypeError("left to ORT")
    if target.is_integer() and not (np.abs(x.astype(np.float64)) < 2**31).all():
        raise ValueError("the result depends on the platform")
    return x.astype(target.numpy())


def _arithmetic(function: Callable[..., Array], *dtypes: type) -> Callable[..., Array]:
    def fold(attributes: Attributes, *inputs: Array) -> Array:
        size = math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
        small = size <= max(_LARGEST_FILL, *(x.size for x in inputs))
        if not small or not any(all(x.dtype == dtype for x in inputs) for dtype in dtypes):
            raise TypeError("left to ORT")
        return function(*inputs)

    return fold


MOVES: dict[str, Callable[..., Array]] = {
    "Concat": lambda a, *parts: np.concatenate(parts, a["axis"], casting="no"),
    "Gather": lambda a, x, indices: np.take(x, indices.astype(np.int64), a.get("axis", 0)),
    "Identity": lambda a, x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda a, x, axes=None: x.squeeze(tuple(_listed(a, "axes", axes)) or None),
    "Transpose": lambda a, x: x.transpose(a.get("perm")),
    "Unsqueeze": lambda a, x, axes=None: np.expand_dims(x, _listed(a, "axes", axes)),
}
FOLDS: dict[str, Callable[..., Array]] = MOVES | {
    "Add": _arithmetic(np.add, np.float32, np.int64),
    "Cast": _cast,
    "ConstantOfShape": _fill,
    "Div": _arithmetic(np.divide, np.float32),
    "Expand": _expand,
    "Mul": _arithmetic(np.multiply, np.float32, np.int64),
    "Neg": _arithmetic(np.negative, np.float32, np.int64),
    "Sqrt": _arithmetic(np.sqrt, np.float32),
    "Sub": _arithmetic(np.subtract, np.float32, np.int64),
}


def fold(op_type: str, attributes: Attributes, inputs: Sequence[Any]) -> Array | None:
    """None for anything doubtful: ORT then computes the node, or says what is wrong with it."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(FOLDS[op_type](attributes, *inputs))
    except (IndexError, OverflowError, TypeError, ValueError):
        return None
