"""Runs a whole model in float64.

Each node runs on its record's reference, or else on onnx.reference.
Nothing is rounded, so a Cast to a float type changes nothing. Arithmetic that only ever sees
float32 constants and shapes stays in float32, because resize scales depend on its rounding.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.reference.control_flow import run_subgraphs
from ortgrad.opset.core.errors import InputError, OrtGradError, blame
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, Array, is_float, widen
from ortgrad.opset.core.table import attributes_of, describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Call, Reference, defaults
from ortgrad.opset.standard.reference.sequences import NOTHING

_Input = TypeVar("_Input")
Scope = MutableMapping[ir.Value, Array]


class NoReference(OrtGradError):
    """The reason why a model cannot be evaluated."""


def evaluate(
    model: ir.Model, feeds: Mapping[str, Array], masks: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """The outputs by name. `masks` holds what each Dropout drew, by the name of its mask output."""
    scope: Scope = {
        value: widen(array) if is_float(array.dtype) else array
        for value in model.graph.inputs
        if (array := feeds.get(value.name or "")) is not None
    }
    with np.errstate(all="ignore"):
        results = Evaluator(model.opset_imports, masks or {}).run_graph(model.graph, scope)
    return {
        value.name or "": result for value, result in zip(model.graph.outputs, results, strict=True)
    }


class Evaluator:
    def __init__(self, opsets: Mapping[str, int], masks: Mapping[str, Array]) -> None:
        self._opsets = dict(opsets)
        self._masks = masks
        self.opset = opsets.get("", 0)
        # A loop runs its nodes many times, so onnx.reference is set up only once for each.
        self._repeated: dict[ir.Node, tuple[object, ReferenceEvaluator] | None] = {}

    def run_graph(self, graph: ir.Graph, scope: Scope) -> list[Array]:
        for value in graph.initializers.values():
            if value not in scope and value.const_value is not None:
                scope[value] = tensor_array(value.const_value)
        for node in graph:
            inputs = [None if value is None else scope[value] for value in node.inputs]
            scope.update(zip(node.outputs, self._run_in_scope(node, inputs, scope), strict=False))
        return [scope[value] for value in graph.outputs]

    def _run_in_scope(
        self, node: ir.Node, inputs: list[Array | None], scope: Scope
    ) -> Sequence[Array]:
        if not has_trait(node, Trait.BRANCHES | Trait.REPEATS):
            return self.run_node(node, inputs)
        pairs = zip(node.inputs, inputs, strict=True)
        given: list[Any] = [NOTHING if value and array is None else array for value, array in pairs]
        with blame(describe(node)):
            return run_subgraphs(_ArrayMachine(self, scope), node, given, self.opset)

    def run_body(self, body: ir.Graph, scope: Scope, inputs: Sequence[Array]) -> list[Array]:
        """Runs a subgraph. `scope` holds what it reads from outside."""
        for node in body:
            self._repeated.setdefault(node, None)
        own = dict(zip(body.inputs, inputs, strict=True))
        return self.run_graph(body, collections.ChainMap(own, scope))

    def run_node(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        """For a node without subgraphs."""
        attributes = attributes_of(node)
        if operator := operator_of(node):
            with blame(describe(node)):
                return operator.reference(attributes, inputs)
        if has_trait(node, Trait.NO_REFERENCE | Trait.RANDOM) and node.op_type != "Dropout":
            raise NoReference(f"{describe(node)} has no reference")

        if node.op_type == "BitCast" and node.inputs[0] and (dtype := node.inputs[0].dtype):
            return self._run_standard(node, [np.asarray(inputs[0]).astype(dtype.numpy())])
        inputs = _promoted(inputs)
        if node.domain != "" and not record_of(node).reference:
            return self._run_standard(node, inputs)
        first = inputs[0] if inputs else None
        if node.op_type == "Identity":
            return [NOTHING if first is None else first]  # type: ignore[list-item]
        if has_trait(node, Trait.CONTAINER):
            return self._run_on_containers(node, inputs)
        if node.op_type == "Cast" and first is not None and attributes["to"] in DATA_TYPES:
            if is_float(first.dtype) and (first.itemsize == 8 or attributes["to"] != FLOAT32):
                return [widen(first)]
        elif node.op_type == "Dropout" and first is not None:
            training = bool(inputs[2:] and inputs[2])
            kept = [first, np.ones(first.shape, bool)][: len(node.outputs)]
            return self._drop(node, first, inputs[1])[: len(kept)] if training else kept
        elif reference := record_of(node).reference:
            with _as_no_reference(node):
                return _rounded_like(inputs, _run_reference(reference, node, self.opset, inputs))
        elif has_trait(node, Trait.CONTRACTS | Trait.REDUCES | Trait.SUMS):
            # onnx.reference sums in the type of its inputs, which would spend the bound.
            results = self._run_standard(node, list(map(widened, inputs)))
            if (
                node.op_type == "ReduceMean"
                and first is not None
                and first.size == 0 < results[0].size
            ):
                raise NoReference(f"{describe(node)} is undefined on an empty set")
            return _rounded_like(inputs, results)
        return self._run_standard(node, inputs)

    def _run_on_containers(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        reference = record_of(node).reference
        assert reference is not None
        attributes = {**defaults(node.op_type, self.opset), **attributes_of(node)}
        with _as_no_reference(node):
            return reference(Call(attributes, inputs, self.opset, 1))

    def _drop(self, node: ir.Node, data: Array, ratio: Array | None) -> list[Array]:
        mask = self._masks.get(node.outputs[-1].name or "")
        if mask is None or mask.shape != data.shape:
            raise NoReference(f"{describe(node)} draws a mask that is not known")
        return [data * mask / (1 - (0.5 if ratio is None else ratio)), mask]

    def _run_standard(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        feeds = {f"input {index}": array for index, array in enumerate(inputs) if array is not None}
        names = [value.name for value in node.outputs if value.name]
        with _as_no_reference(node):
            results = self._onnx_reference(node, inputs).run(None, feeds)
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        by_name: dict[str, Any] = dict(zip(names, arrays, strict=True))
        return [by_name.get(value.name or "", np.empty(0)) for value in node.outputs]

    def _onnx_reference(self, node: ir.Node, inputs: list[Array | None]) -> ReferenceEvaluator:
        key = [None if array is None else (array.dtype, array.shape) for array in inputs]
        if (made := self._repeated.get(node)) and made[0] == key:
            return made[1]
        # Inputs go by position, so that one which is used twice can take two values.
        proto = ir.serde.serialize_node(node)
        proto.input[:] = [f"input {i}" * (array is not None) for i, array in enumerate(inputs)]
        graph = onnx.helper.make_graph(
            [proto],
            "node",
            [declare(name, array) for name, array in zip(proto.input, inputs, strict=True) if name],
            [onnx.helper.make_empty_tensor_value_info(name) for name in proto.output if name],
        )
        evaluator = ReferenceEvaluator(graph, opsets=self._opsets)
        if node in self._repeated:
            self._repeated[node] = key, evaluator
        return evaluator


@dataclasses.dataclass(frozen=True)
class _ArrayMachine:
    """Runs subgraphs on plain arrays."""

    evaluator: Evaluator
    scope: Scope

    def runner(
        self, body: ir.Graph, carried: Mapping[int, int]
    ) -> Callable[[Sequence[Array]], list[Array]]:
        return lambda inputs: self.evaluator.run_body(body, self.scope, inputs)

    def item(self, contents: Array) -> Array:
        return contents

    def contents(self, item: Array) -> Array:
        return item

    def decided(self, item: Array) -> Array:
        return item

    def moved(self, move: Callable[..., Array], *items: Array) -> Array:
        return move(*items)


def _run_reference(
    reference: Reference, node: ir.Node, opset: int, inputs: Sequence[Array | None]
) -> list[Array]:
    """Returns an array for each output of a standard node. It is empty for an omitted one."""
    wide = list(map(widened, inputs))
    wanted = max((index + 1 for index, value in enumerate(node.outputs) if value.name), default=1)
    attributes = {**defaults(node.op_type, opset, node.domain), **attributes_of(node)}
    with np.errstate(all="ignore"):
        results = reference(Call(attributes, wide, opset, wanted))
    return [np.asarray(results[i]) if i < wanted else np.empty(0) for i in range(len(node.outputs))]


@contextlib.contextmanager
def _as_no_reference(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise NoReference(f"{describe(node)} has no reference: {error}") from error
    except Exception as error:  # onnx.reference has no error type of its own.
        raise NoReference(f"the reference cannot run {describe(node)}") from error


def declare(name: str, array: object) -> onnx.ValueInfoProto:
    if not isinstance(array, np.ndarray):
        return onnx.helper.make_empty_tensor_value_info(name)
    dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, dtype, array.shape)


def is_float_array(array: object) -> TypeGuard[Array]:
    return isinstance(array, np.ndarray) and is_float(array.dtype)


def widened(array: _Input) -> _Input | Array:
    """Returns a float array in float64, and anything else as it is."""
    return widen(array) if is_float_array(array) else array


def _all_float32(inputs: Sequence[Array | None]) -> bool:
    return all(array.itemsize == 4 for array in inputs if is_float_array(array))


def _promoted(inputs: list[Array | None]) -> list[Array | None]:
    """Every float input in float64, unless all of them are float32."""
    return inputs if _all_float32(inputs) else list(map(widened, inputs))


def _rounded_like(inputs: Sequence[Array | None], results: Sequence[Array]) -> Sequence[Array]:
    """Rounds float64 results once, if the inputs were float32."""
    if not _all_float32(inputs):
        return results
    with np.errstate(over="ignore"):
        return [each.astype(np.float32) if is_float_array(each) else each for each in results]
