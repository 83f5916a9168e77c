"""How standard operators are computed as a model loads. ORT folds whatever else is constant.

A fold takes a node's attributes and its inputs as arrays. It gives the bits that ORT would, or
raises one of `shape_rules.MALFORMED`. Those that only move elements also take arrays of objects,
which hold dynamic sizes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import READABLE_TYPES, Attributes
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.sizes import Integer, exact_quotient, function, is_nonnegative, minimum
from ortgrad.opset.standard.shape_rules import slice_range, slice_settings

Fold = Callable[..., Array]

# Larger results would cost more to store than to compute.
_LARGEST_FILL = 2**14
_EXACT_TYPES = tuple(map(np.dtype, (bool, np.int32, np.int64, np.float32, np.float64)))


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """The fold of an elementwise operator.

    `on_sizes` computes one element from operands of which some are dynamic sizes and the others
    whole numbers. It returns None if it cannot. `on_float_sizes` replaces it in float tensors.
    """

    on_arrays: Callable[..., Array]
    on_sizes: Callable[..., Any] = lambda *sizes: None
    on_float_sizes: Callable[..., Any] | None = None

    def __call__(self, attributes: Attributes, *inputs: Array) -> Array:
        size = math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
        types = {x.dtype for x in inputs}
        small = size <= max(_LARGEST_FILL, *(x.size for x in inputs))
        if not small or not types.issubset(_EXACT_TYPES) or len(types - {np.dtype(bool)}) > 1:
            raise TypeError("left to ORT")
        return self.on_arrays(*inputs)


def _divide(a: Array, b: Array) -> Array:
    """Divides as ONNX does, which rounds a quotient of integers towards zero."""
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    if not b.all():
        raise ZeroDivisionError
    return np.asarray((a - np.fmod(a, b)) // b)


def _divide_sizes(a: Integer, b: Integer) -> Integer:
    if isinstance(b, int) and b > 0 and is_nonnegative(a):
        return a // b
    exact = exact_quotient(a, b)
    return function("quotient", a, b, signed=True) if exact is None else exact


def _less(a: Integer, b: Integer) -> bool | None:
    if is_nonnegative(b - a - 1) or (isinstance(a, int) and a < 0 and is_nonnegative(b)):
        return True
    at_least = is_nonnegative(a - b) or (isinstance(b, int) and b <= 0 and is_nonnegative(a))
    return False if at_least else None


def _equal(a: Integer, b: Integer) -> bool | None:
    return True if a == b else False if _less(a, b) or _less(b, a) else None


def _reduced(ufunc: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: functools.reduce(ufunc, operands)


ADD = Elementwise(np.add, lambda a, b: a + b)
SUB = Elementwise(np.subtract, lambda a, b: a - b)
MUL = Elementwise(np.multiply, lambda a, b: a * b)
DIV = Elementwise(_divide, _divide_sizes, exact_quotient)
NEG = Elementwise(np.negative, lambda a: -a)
SQRT = Elementwise(np.sqrt)
FLOOR = Elementwise(np.floor, lambda a: a)
CEIL = Elementwise(np.ceil, lambda a: a)
MIN = Elementwise(_reduced(np.minimum), _reduced(minimum))  # type: ignore[arg-type]
MAX = Elementwise(_reduced(np.maximum), lambda a, b: a + b - minimum(a, b))
EQUAL = Elementwise(np.equal, _equal)
LESS = Elementwise(np.less, _less)
GREATER = Elementwise(np.greater, lambda a, b: _less(b, a))
NOT = Elementwise(np.logical_not)
WHERE = Elementwise(np.where, lambda condition, a, b: a if condition else b)


def mod(attributes: Attributes, a: Array, b: Array) -> Array:
    if a.dtype.kind != "i" or not b.all():
        raise ValueError("left to ORT")
    return Elementwise(np.fmod if attributes.get("fmod") else np.mod)(attributes, a, b)


def cast(attributes: Attributes, x: Array, like: Array | None = None) -> Array:
    target = ir.DataType(attributes["to"]) if like is None else ir.DataType.from_numpy(like.dtype)
    if not {ir.DataType.from_numpy(x.dtype), target} <= {*READABLE_TYPES, ir.DataType.DOUBLE}:
        raise TypeError("left to ORT")
    if x.dtype == np.float64 and target.itemsize == 2:
        raise TypeError("ORT rounds twice")
    narrows = target.is_integer() and x.dtype != target.numpy()
    if narrows and not (np.abs(x.astype(np.float64)) < 2**31).all():
        raise ValueError("the result depends on the platform")
    return x.astype(target.numpy())


def _axes(attributes: Attributes, given: Array | None) -> tuple[int, ...]:
    return tuple(attributes.get("axes", ()) if given is None else given.ravel().tolist())


def identity(attributes: Attributes, x: Array) -> Array:
    return x


def concat(attributes: Attributes, *parts: Array) -> Array:
    mixed = any(part.dtype == object for part in parts)
    return np.concatenate(parts, attributes["axis"], casting="safe" if mixed else "no")


def gather(attributes: Attributes, x: Array, indices: Array) -> Array:
    taken = np.take(x, indices.astype(np.int64), attributes.get("axis", 0))
    return np.asarray(taken, x.dtype)


def scatter_elements(attributes: Attributes, x: Array, indices: Array, updates: Array) -> Array:
    if x.ndim != 1 or attributes.get("reduction", "none") != "none":
        raise ValueError("left to ORT")
    result = x.astype(np.result_type(x, updates))
    result[indices.astype(np.int64)] = updates
    return result


def reshape(attributes: Attributes, x: Array, shape: Array) -> Array:
    copies = not attributes.get("allowzero")
    return x.reshape([x.shape[i] if copies and n == 0 else n for i, n in enumerate(shape.tolist())])


def sliced(attributes: Attributes, x: Array, *settings: Array | None) -> Array:
    given = [None, *(None if each is None else ValueInfo.of_array(each) for each in settings)]
    for start, end, axis, step in zip(*slice_settings(attributes, given), strict=True):
        x = np.take(x, np.array(slice_range(x.shape[axis], start, end, step), np.int64), axis)
    return x


def squeeze(attributes: Attributes, x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(_axes(attributes, axes) or None)


def unsqueeze(attributes: Attributes, x: Array, axes: Array | None = None) -> Array:
    return np.expand_dims(x, _axes(attributes, axes))


def transpose(attributes: Attributes, x: Array) -> Array:
    return x.transpose(attributes.get("perm"))


def expand(attributes: Attributes, x: Array, shape: Array) -> Array:
    full = np.broadcast_shapes(x.shape, tuple(shape.tolist()))
    if math.prod(full) > max(_LARGEST_FILL, x.size):
        raise ValueError("too large")
    return np.broadcast_to(x, full)


def filled(attributes: Attributes, shape: Array) -> Array:
    value = attributes["value"].numpy() if "value" in attributes else np.zeros(1, np.float32)
    return expand(attributes, value.reshape(()), shape)


def arange(attributes: Attributes, start: Array, limit: Array, step: Array) -> Array:
    numbers = range(start.item(), limit.item(), step.item())
    if len(numbers) > _LARGEST_FILL:
        raise ValueError("too large")
    return np.array(numbers, start.dtype)


def product(attributes: Attributes, x: Array, axes: Array | None = None) -> Array:
    if x.dtype not in (np.int64, object) or attributes.get("noop_with_empty_axes"):
        raise TypeError("the order of the factors would matter")
    keeps = bool(attributes.get("keepdims", 1))
    return np.asarray(np.prod(x, _axes(attributes, axes) or None, keepdims=keeps), x.dtype)
