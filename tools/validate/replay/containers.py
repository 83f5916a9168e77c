"""Carries estimates through sequences and optional values, and makes those comparable."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator, NoReference
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import describe, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.tools.validate.replay.estimate import Estimate


def packed(contents: Any) -> Array:
    """Returns a sequence as one array, with its tensors padded to one shape and stacked.

    An empty optional value becomes an empty array, and an array stays as it is.
    """
    if isinstance(contents, np.ndarray):
        return contents
    if not contents or not isinstance(contents[0], np.ndarray):  # ORT also has sequences of maps.
        return np.zeros((0,) if isinstance(contents, list) else (0, 0))
    rank = max(array.ndim for array in contents)
    arrays = [array[(None,) * (rank - array.ndim)] for array in contents]
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    stack = np.zeros(
        (len(arrays), *shape), max((a.dtype for a in arrays), key=lambda t: t.itemsize)
    )
    for index, array in enumerate(arrays):
        stack[index, ...][tuple(slice(size) for size in array.shape)] = array
    return stack


def packed_estimate(item: Estimate) -> Estimate:
    return item if isinstance(item.value, np.ndarray) else moved(packed, item)


def each_tensor(function: Callable[..., Array], first: Any, *others: Any) -> Any:
    """Applies a function to some arrays, or to those at each position of some sequences."""
    if isinstance(first, np.ndarray):
        return function(first, *others)
    return type(first)(function(*arrays) for arrays in zip(first, *others, strict=True))


def full_error(item: Estimate) -> Any:
    """Returns an error for every element, which is zero if the estimate is exact."""
    if item.error is None:
        return each_tensor(lambda array: np.broadcast_to(0.0, array.shape), item.value)
    return each_tensor(lambda array, e: np.broadcast_to(e, array.shape), item.value, item.error)


def moved(move: Callable[..., Any], *items: Estimate) -> Estimate:
    """Applies a function that only moves elements, to the values and to their errors alike."""
    exact = all(item.error is None for item in items)
    return Estimate(
        move(*(item.value for item in items)),
        None if exact else move(*map(full_error, items)),
        any(item.activation for item in items),
        next((item.unbounded for item in items if item.unbounded), None),
    )


def handles_containers(node: ir.Node, inputs: Sequence[Estimate | None]) -> bool:
    given = (item.value for item in inputs if item is not None)
    return has_trait(node, Trait.CONTAINER) or not all(isinstance(a, np.ndarray) for a in given)


def estimate_containers(
    evaluator: Evaluator, node: ir.Node, inputs: Sequence[Estimate | None]
) -> list[Estimate]:
    if not has_trait(node, Trait.CONTAINER | Trait.MOVES_DATA):
        raise NoReference(f"{describe(node)} has no reference for an input that is no tensor")
    data = [item for item in inputs[: record_of(node).data] if item is not None]
    rest = [item for item in inputs[len(data) :] if item is not None]
    if data and any(item.error is not None or item.unbounded for item in rest):
        raise NoReference(f"{describe(node)} takes a position that rounding can change")
    settings = [item.value for item in rest]
    return [moved(lambda *arrays: evaluator.run_node(node, [*arrays, *settings])[0], *data)]
