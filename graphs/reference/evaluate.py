"""Runs a whole model in float64.

Each node runs on its record's reference, or else on onnx.reference.
Nothing is rounded, so a Cast to a float type changes nothing. Arithmetic that only ever sees
float32 constants and shapes stays in float32, because resize scales depend on its rounding.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ortgrad.graphs.files.models import tensor_array
from ortgrad.opset.core.errors import InputError, OrtGradError, blame
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, Array, is_float, widen
from ortgrad.opset.core.table import attributes_of, describe, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Call, Reference, defaults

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
        attributes = attributes_of(node)
        if node.domain == "" and node.op_type == "If":
            return self._run_body(attributes["then_branch" if inputs[0] else "else_branch"], scope)
        if node.domain == "" and node.op_type == "Loop":
            return self._run_loop(attributes["body"], inputs, scope)
        return self.run_node(node, inputs)

    def run_node(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        """For a node without subgraphs."""
        attributes = attributes_of(node)
        if operator := operator_of(node):
            with blame(describe(node)):
                return operator.reference(attributes, inputs)
        if has_trait(node, Trait.NO_REFERENCE | Trait.RANDOM) and node.op_type != "Dropout":
            raise NoReference(f"{describe(node)} has no reference")

        inputs = _promoted(inputs)
        if node.domain != "" and not record_of(node).reference:
            return self._run_standard(node, inputs)
        first = inputs[0] if inputs else None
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

    def _run_body(self, body: ir.Graph, scope: Scope, *inputs: Array) -> list[Array]:
        own = dict(zip(body.inputs, inputs, strict=False))
        return self.run_graph(body, collections.ChainMap(own, scope))

    def _run_loop(self, body: ir.Graph, inputs: list[Array | None], scope: Scope) -> list[Array]:
        limit, condition = inputs[:2]
        carried = [array for array in inputs[2:] if array is not None]
        going, scans = np.array(True) if condition is None else condition, []
        for step in itertools.count() if limit is None else range(limit.item()):
            if not going:
                break
            going, *results = self._run_body(body, scope, np.array(step), going, *carried)
            scans.append(results[len(carried) :])
            carried = results[: len(carried)]
        if not scans and len(body.outputs) > len(carried) + 1:
            raise NoReference("a Loop ran no step, so its scan outputs have no shape")
        return carried + [np.stack(items) for items in zip(*scans, strict=True)]

    def _drop(self, node: ir.Node, data: Array, ratio: Array | None) -> list[Array]:
        mask = self._masks.get(node.outputs[-1].name or "")
        if mask is None or mask.shape != data.shape:
            raise NoReference(f"{describe(node)} draws a mask that is not known")
        return [data * mask / (1 - (0.5 if ratio is None else ratio)), mask]

    def _run_standard(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        feeds = {f"input {index}": array for index, array in enumerate(inputs) if array is not None}
        names = [value.name for value in node.outputs if value.name]
        with _as_no_reference(node):
            # Inputs go by position, so that one which is used twice can take two values.
            proto = ir.serde.serialize_node(node)
            proto.input[:] = [f"input {i}" * (array is not None) for i, array in enumerate(inputs)]
            graph = onnx.helper.make_graph(
                [proto],
                "node",
                [declare(name, array) for name, array in feeds.items()],
                [onnx.helper.make_empty_tensor_value_info(name) for name in names],
            )
            results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, feeds)
        arrays = (np.asarray(each) if isinstance(each, np.generic) else each for each in results)
        by_name: dict[str, Any] = dict(zip(names, arrays, strict=True))
        return [by_name.get(value.name or "", np.empty(0)) for value in node.outputs]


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
