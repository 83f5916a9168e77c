"""Runs If, Loop, Scan and SequenceMap, on arrays or on anything that stands for them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import attributes_of, has_trait
from ortgrad.opset.core.traits import Trait

_Item = TypeVar("_Item")
_FIRST_OPSET_WITHOUT_SCAN_BATCH = 9


class Machine(Protocol[_Item]):
    """Computes with items, each of which holds a tensor or a sequence, and perhaps more."""

    def runner(
        self, body: ir.Graph, carried: Mapping[int, int]
    ) -> Callable[[Sequence[_Item]], list[_Item]]:
        """Returns a function that runs a subgraph, once for each trip.

        `carried` gives, for each input that carries a value, the previous trip's output that it is.
        """

    def item(self, contents: Any) -> _Item:
        """Returns an item that is known exactly."""

    def decided(self, item: _Item) -> Any:
        """Returns the contents of a condition or a count."""

    def contents(self, item: _Item) -> Any: ...

    def moved(self, move: Callable[..., Any], *items: _Item) -> _Item:
        """Applies a function that only moves elements."""


def run_subgraphs(
    machine: Machine[_Item], node: ir.Node, inputs: Sequence[_Item | None], opset: int
) -> list[_Item]:
    """Returns the outputs of a node that branches or repeats. Raises InputError."""
    results, count = _run(machine, node, inputs, opset), len(node.outputs)
    require(len(results) == count, f"its subgraphs give {len(results)} outputs, not {count}")
    return results


def _run(
    machine: Machine[_Item], node: ir.Node, inputs: Sequence[_Item | None], opset: int
) -> list[_Item]:
    attributes, given = attributes_of(node), [item for item in inputs if item is not None]
    if has_trait(node, Trait.BRANCHES):
        taken = "then_branch" if machine.decided(given[0]) else "else_branch"
        return machine.runner(attributes[taken], {})([])
    if node.op_type == "Loop":
        return _loop(machine, attributes["body"], inputs)
    if node.op_type == "SequenceMap":
        return _map(machine, attributes["body"], given)
    if opset < _FIRST_OPSET_WITHOUT_SCAN_BATCH:
        return _scan_batch(machine, attributes, inputs)
    return _scan(machine, attributes, given)


def _loop(machine: Machine[_Item], body: ir.Graph, inputs: Sequence[_Item | None]) -> list[_Item]:
    limit, condition = inputs[:2]
    state = [item for item in inputs[2:] if item is not None]
    count = len(state)
    run = machine.runner(body, {2 + index: 1 + index for index in range(count)})
    # As in ORT, the body can end the loop even if the node has no condition.
    going, trips = machine.item(np.array(True)) if condition is None else condition, []
    for trip in itertools.count() if limit is None else range(machine.decided(limit).item()):
        if not machine.decided(going):
            break
        number = np.full([1] * len(body.inputs[0].shape or ()), trip, np.int64)
        going, *results = run([machine.item(number), going, *state])
        state = results[:count]
        trips.append(results[count:])
    return state + _stacked(machine, body.outputs[1 + count :], trips)


def _scan(
    machine: Machine[_Item], attributes: Mapping[str, Any], inputs: Sequence[_Item]
) -> list[_Item]:
    body, count = attributes["body"], len(inputs) - attributes["num_scan_inputs"]

    def settings(side: str, items: Sequence[_Item]) -> list[tuple[_Item, int, int]]:
        lists = (attributes.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
        axes, backwards = (each or [0] * len(items) for each in lists)
        return list(zip(items, axes, backwards, strict=True))

    state = list(inputs[:count])
    scanned = [
        machine.moved(functools.partial(_to_steps, axis, backwards), item)
        for item, axis, backwards in settings("input", inputs[count:])
    ]
    lengths = {len(machine.contents(item)) for item in scanned}
    require(len(lengths) == 1, "its scanned inputs differ in length")
    run, trips = machine.runner(body, {index: index for index in range(count)}), []
    for trip in range(lengths.pop()):
        results = run([*state, *(_at(machine, item, trip) for item in scanned)])
        state = results[:count]
        trips.append(results[count:])
    stacks = settings("output", _stacked(machine, body.outputs[count:], trips))
    return state + [
        machine.moved(functools.partial(_from_steps, axis, backwards), item)
        for item, axis, backwards in stacks
    ]


def _scan_batch(
    machine: Machine[_Item], attributes: Mapping[str, Any], inputs: Sequence[_Item | None]
) -> list[_Item]:
    """Runs opset 8's Scan, which takes a batch of sequences, and pads its results with zeros."""
    given = [item for item in inputs[1:] if item is not None]
    count = len(given) - attributes["num_scan_inputs"]
    examples, steps = machine.contents(given[-1]).shape[:2]
    lengths = [steps] * examples if inputs[0] is None else machine.decided(inputs[0])
    attributes = {**attributes, "scan_input_directions": attributes.get("directions")}

    def padded(array: Array) -> Array:
        return np.pad(array, [(0, steps - len(array))] + [(0, 0)] * (array.ndim - 1))

    rows = []
    for example, length in enumerate(lengths):
        state = [_at(machine, item, example) for item in given[:count]]
        scanned = [_at(machine, item, (example, slice(length))) for item in given[count:]]
        results = _scan(machine, attributes, state + scanned)
        rows.append(results[:count] + [machine.moved(padded, item) for item in results[count:]])
    return _stacked(machine, attributes["body"].outputs, rows)


def _map(machine: Machine[_Item], body: ir.Graph, inputs: Sequence[_Item]) -> list[_Item]:
    run, listed = machine.runner(body, {}), [isinstance(machine.contents(i), list) for i in inputs]
    trips = [
        run([_at(machine, i, trip) if each else i for i, each in zip(inputs, listed, strict=True)])
        for trip in range(len(machine.contents(inputs[0])))
    ]
    return [
        machine.moved(lambda *arrays: list(arrays), *(results[index] for results in trips))
        for index in range(len(body.outputs))
    ]


def _at(machine: Machine[_Item], item: _Item, index: Any) -> _Item:
    return machine.moved(lambda contents: np.asarray(contents[index]), item)


def _to_steps(axis: int, backwards: int, array: Array) -> Array:
    return np.moveaxis(array, axis, 0)[:: -1 if backwards else 1]


def _from_steps(axis: int, backwards: int, steps: Array) -> Array:
    return np.moveaxis(steps[:: -1 if backwards else 1], 0, axis)


def _stacked(
    machine: Machine[_Item], outputs: Sequence[ir.Value], trips: Sequence[Sequence[_Item]]
) -> list[_Item]:
    """Stacks what the trips gave. Without any, ORT takes the declared sizes, or else zeros."""
    if trips:
        columns = zip(*trips, strict=True)
        return [machine.moved(lambda *arrays: np.stack(arrays), *items) for items in columns]
    shapes = ([n if isinstance(n, int) else 0 for n in shape_of(v) or ()] for v in outputs)
    return [
        machine.item(np.zeros((0, *shape), (value.dtype or ir.DataType.FLOAT).numpy()))
        for value, shape in zip(outputs, shapes, strict=True)
    ]
