"""Finds the elements of a node's outputs that depend on a NaN in its inputs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator
from ortgrad.opset.conv.operators import CONV_WGRAD
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of, subgraphs_of
from ortgrad.opset.core.traits import Trait

# This value stands in for a NaN, with either sign. It outweighs any data, and yet a few products of
# it stay finite.
_HUGE = 1e30


def reached_by_nan(
    evaluator: Evaluator, node: ir.Node, inputs: Sequence[Array | None]
) -> list[Array] | None:
    """Returns a mask for each output, or None if the inputs are clean. Raises NoReference.

    A reference that selects, as a maximum does, may drop a NaN which a runtime keeps. So an element
    also counts if it changes with what stands in for the NaN.
    """
    operator = operator_of(node)
    interpolates = operator is None and has_trait(node, Trait.RESIZES)
    gives_filter = operator is not None and operator.outputs == CONV_WGRAD.outputs
    # An infinity is an ordinary value, such as a mask, except where products may make a NaN of it.
    multiplies = interpolates or has_trait(
        node, Trait.CONTRACTS | Trait.NORMALIZES | Trait.SPREADS_NAN
    )
    spoiled = {
        index: mask
        for index, array in enumerate(inputs)
        if isinstance(array, np.ndarray) and is_float(array.dtype)
        if (mask := ~np.isfinite(array) if multiplies else np.isnan(array)).any()
    }
    if not spoiled or has_trait(node, Trait.CONTAINER):
        return None
    if subgraphs_of(node) or has_trait(node, Trait.SPREADS_NAN):
        return [np.array(True)] * len(node.outputs)
    if interpolates and 0 in spoiled:
        (result,) = evaluator.run_node(node, list(inputs))
        axes = np.flatnonzero(np.not_equal(result.shape, spoiled[0].shape))
        reach = 2 if attributes_of(node).get("mode") == "cubic" else 1
        spoiled[0] = _with_neighbours(spoiled[0], np.repeat(axes, reach))
    convolves = has_trait(node, Trait.CONTRACTS) and has_trait(node, Trait.WINDOWED)
    if convolves and not gives_filter and 1 in spoiled:
        spoiled[1] = _on_every_tap(node, spoiled[1])

    def run_with(stand_in: float) -> Sequence[Array]:
        arrays = list(inputs)
        for index, mask in spoiled.items():
            arrays[index] = np.where(mask, stand_in, widen(np.asarray(arrays[index])))
        return evaluator.run_node(node, arrays)

    masks = list(map(_differs, *map(run_with, (np.nan, _HUGE, -_HUGE))))
    return [_on_every_tap(node, masks[0]), *masks[1:]] if gives_filter else masks


def _differs(with_nan: Array, above: Array, below: Array) -> Array:
    if not np.shape(with_nan) == np.shape(above) == np.shape(below):
        return np.array(True)
    return np.asarray((with_nan != with_nan) | (above != below))


def _with_neighbours(mask: Array, axes: Array) -> Array:
    """Grows a mask by one cell along an axis, for each time that it is given.

    An interpolation may multiply the cell next to its source by zero, which keeps a NaN.
    """
    for axis in axes:
        padded = np.pad(np.moveaxis(mask, axis, 0), [(1, 1)] + [(0, 0)] * (mask.ndim - 1))
        mask = np.moveaxis(padded[:-2] | padded[1:-1] | padded[2:], 0, axis)
    return mask


def _on_every_tap(node: ir.Node, mask: Array) -> Array:
    """Spreads a filter's mask over all of its taps.

    Other runtimes multiply the padding too, so it does not matter which tap meets a NaN.
    """
    first = 1 if attributes_of(node).get("channels_last") else 2
    taps = tuple(range(first, first + mask.ndim - 2))
    return np.broadcast_to(mask.any(taps, keepdims=True), mask.shape)
