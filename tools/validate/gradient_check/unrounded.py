"""Evaluates nodes as the function that a gradient is taken of: no rounding, and fixed masks."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import reachable, reads
from ortgrad.graphs.reference.evaluate import Evaluator, NoReference, is_float_array, widened
from ortgrad.graphs.runtime.footprint import last_uses
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.marks import is_straight_through
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.table import attributes_of, describe, float_settings, has_trait
from ortgrad.opset.core.traits import Trait

Tensors = dict[ir.Value, Array]


class UnroundedEvaluator(Evaluator):
    """Evaluates nodes in float64, as a smooth and repeatable function.

    A Cast to any float type changes nothing, nor does a quantiser's Round, since both have the
    gradient of the identity. A Dropout draws the same mask in every run.
    """

    def __init__(self, model: ir.Model, seed: int) -> None:
        super().__init__(model.opset_imports, {})
        self._seed = seed

    def run_node(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        first = inputs[0] if inputs else None
        if first is not None and (is_straight_through(node) or _casts_between_floats(node, inputs)):
            return [first]
        try:
            results = super().run_node(node, inputs)
        except InputError as error:
            raise NoReference(str(error)) from error
        return [widen(each) if _is_narrow(each) else each for each in results]

    def run(
        self, nodes: Sequence[ir.Node], known: Tensors, wanted: Collection[ir.Value]
    ) -> Tensors:
        """Returns `wanted`. The nodes must be in order, and read nothing that is not `known`."""
        scope = dict(known)
        for node in sweep(nodes, scope, wanted):
            self.run_into(node, scope)
        return {value: scope[value] for value in wanted}

    def run_into(self, node: ir.Node, scope: Tensors) -> None:
        if missing := [value for value in reads(node) if value not in scope]:
            raise NoReference(f"{describe(node)} reads {missing[0].name!r}, which is not known")
        inputs = [None if value is None else scope[value] for value in node.inputs]
        scope.update(zip(node.outputs, self._run_in_scope(node, inputs, scope), strict=False))

    def _drop(self, node: ir.Node, data: Array, ratio: Array | None) -> list[Array]:
        name = zlib.crc32((node.outputs[0].name or "").encode())
        share = 0.5 if ratio is None else float(ratio.item())
        mask = np.asarray(np.random.default_rng([self._seed, name]).random(data.shape) >= share)
        return [np.where(mask, data / (1 - share), 0), mask]


def sweep(
    nodes: Sequence[ir.Node], scope: Tensors, kept: Collection[ir.Value] = ()
) -> Iterator[ir.Node]:
    """Yields each node, and afterwards drops from `scope` what no later node reads.

    A node's initializers are put into `scope` just before it, so that few are held in float64.
    """
    dying, kept = last_uses(nodes), set(kept)
    for value in kept:
        _load(value, scope)
    for node in nodes:
        for value in reads(node):
            _load(value, scope)
        yield node
        for value in dying[node]:
            if value not in kept:
                scope.pop(value, None)


def ancestors(
    values: Iterable[ir.Value], passes: Callable[[ir.Value], bool] = lambda value: True
) -> set[ir.Value]:
    """Returns the values and all that they are computed from, going only through what `passes`."""
    return reachable(values, lambda v: reads(node) if passes(v) and (node := v.producer()) else ())


def settings(node: ir.Node) -> list[ir.Value]:
    return list(filter(None, float_settings(node)))


def by_value(values: Iterable[ir.Value], feeds: Mapping[str, Array]) -> Tensors:
    """Returns the arrays that `feeds` has for these values, with floats in float64."""
    return {value: widened(feeds[value.name or ""]) for value in values if value.name in feeds}


def flat(arrays: Iterable[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


def unflat(vector: Array, like: Mapping[ir.Value, Array]) -> Tensors:
    pieces = np.split(vector, np.cumsum([array.size for array in like.values()])[:-1])
    return {
        value: piece.reshape(array.shape)
        for (value, array), piece in zip(like.items(), pieces, strict=True)
    }


def _load(value: ir.Value, scope: Tensors) -> None:
    if value not in scope and value.const_value is not None and value.producer() is None:
        array = tensor_array(value.const_value)
        scope[value] = widen(array) if _is_narrow(array) else array


def _is_narrow(array: Array) -> bool:
    return is_float_array(array) and array.itemsize < 4


def _casts_between_floats(node: ir.Node, inputs: list[Array | None]) -> bool:
    first, last = inputs[0], inputs[-1]
    if not has_trait(node, Trait.CASTS):
        return False
    assert first is not None and last is not None
    target = attributes_of(node).get("to") or ir.DataType.from_numpy(last.dtype)
    return first.dtype == np.float64 and ir.DataType(target).is_floating_point()
