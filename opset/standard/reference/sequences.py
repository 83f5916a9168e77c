"""Evaluates the operators on sequences and optional values.

A sequence is a list of arrays, as in ORT's Python interface. An optional value is what it holds, or
else `NOTHING`, because None already stands for an input that was left out.
"""

from typing import Any

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.standard.call import Call

NOTHING = ()


def _position(call: Call, index: int, default: int, *, beyond: int = 0) -> int:
    """Returns a position that may count from the end. It may lie `beyond` the last tensor."""
    count, given = len(call.x), call.optional(index)
    position = default if given is None else int(given.item())
    require(-count <= position < count + beyond, f"position {position} is out of range")
    return position + count if position < 0 else position


def at(call: Call) -> list[Any]:
    return [call.x[_position(call, 1, 0)]]


def erase(call: Call) -> list[Any]:
    position = _position(call, 1, -1)
    return [[*call.x[:position], *call.x[position + 1 :]]]


def insert(call: Call) -> list[Any]:
    position = _position(call, 2, len(call.x), beyond=1)
    return [[*call.x[:position], call.input(1), *call.x[position:]]]


def length(call: Call) -> list[Any]:
    return [np.array(len(call.x), np.int64)]


def concat(call: Call) -> list[Any]:
    join = np.stack if call.attributes["new_axis"] else np.concatenate
    return [join(list(call.x), call.attributes["axis"])]


def split(call: Call) -> list[Any]:
    axis, sizes = call.attributes["axis"], call.optional(1)
    total = call.x.shape[axis]
    if sizes is None and not call.attributes["keepdims"]:
        return [[np.asarray(each) for each in np.moveaxis(call.x, axis, 0)]]
    if sizes is None or sizes.ndim == 0:
        step = 1 if sizes is None else int(sizes)
        sizes = np.diff([*range(0, total, step), total])
    require(sizes.sum() == total, "the sizes do not add up to that of the axis")
    return [np.split(call.x, np.cumsum(sizes, dtype=np.int64), axis)[:-1]]


def optional(call: Call) -> list[Any]:
    return [NOTHING if call.optional(0) is None else call.x]


def _is_empty(value: object) -> bool:
    return value is None or value is NOTHING


def element(call: Call) -> list[Any]:
    require(not _is_empty(call.optional(0)), "its input is empty")
    return [call.x]


def has_element(call: Call) -> list[Any]:
    return [np.array(not _is_empty(call.optional(0)))]
