"""Estimates the nodes that repeat a step or choose a branch: recurrent layers and control flow.

A subgraph's nodes are estimated like any span. Over the trips of a loop that bound may grow far
beyond the real error, so the loop is then run again with the probes of `opset/core/probes.py`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.reference.control_flow import run_subgraphs
from ortgrad.graphs.reference.evaluate import Evaluator, NoReference, is_float_array, widened
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.probes import PROBES, Probes, reach
from ortgrad.opset.core.table import attributes_of, describe, has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.recurrent.bound import bounded
from ortgrad.opset.standard.recurrent.layer import Cell, Layer, shapes
from ortgrad.opset.standard.shape_rules import MALFORMED
from ortgrad.tools.validate.replay.containers import (
    each_tensor,
    full_error,
    moved,
    packed_estimate,
)
from ortgrad.tools.validate.replay.estimate import Estimate
from ortgrad.tools.validate.replay.expectation import Expectation
from ortgrad.tools.validate.replay.rounding import Inputs

# Probes cost many runs of a body, and gain little on a bound below this share of the values.
_TIGHT = 2.0**-14

_Trip = Callable[[Sequence[Estimate]], list[Estimate]]


def estimate_layer(
    node: ir.Node, inputs: Inputs, y: Array | None, narrow: np.dtype[Any] | None
) -> list[Estimate]:
    """Estimates a recurrent layer. With its recorded `y`, each step starts from the one before."""
    given = {index: item for index, item in enumerate(inputs) if item is not None}
    arrays = [None if item is None else widened(item.value) for item in inputs]
    errors = {index: item.error for index, item in given.items() if item.error is not None}
    try:
        layer = Layer.of(Cell[node.op_type], attributes_of(node))
        y = y if y is not None and y.shape == shapes(attributes_of(node), arrays)[0] else None
        values, bounds = bounded(layer, arrays, errors, y, narrow or np.dtype(np.float32))
    except MALFORMED as error:
        raise NoReference(f"its inputs do not fit: {error}") from error
    activation = any(item.activation for item in given.values())
    reason = next((item.unbounded for item in given.values() if item.unbounded), None)
    found = (Estimate(*pair, activation, reason) for pair in zip(values, bounds, strict=True))
    return [_unless_chaotic(node, item) if y is None else item for item in found]


@dataclasses.dataclass(frozen=True)
class SubgraphEstimator:
    """Is the machine that runs subgraphs on estimates."""

    evaluator: Evaluator
    lookup: Callable[[ir.Value], Estimate | None]
    estimate_body: Callable[[ir.Graph, Sequence[Estimate]], list[Estimate]]
    probing: bool = False

    def estimate(self, node: ir.Node, inputs: Inputs) -> list[Estimate]:
        """Estimates a node that branches or repeats. Raises NoReference."""
        if has_trait(node, Trait.BRANCHES):
            return self._run(node, inputs)
        running: list[Estimate] = []
        try:
            running = self._run(node, inputs)
            if all(map(_is_tight, running)):
                return running
        except NoReference:
            pass  # The running bound may have grown until it left a decision in doubt.
        try:
            probed = dataclasses.replace(self, probing=True)._run(node, inputs)
        except NoReference:
            if not running:
                raise
            probed = running
        found = map(_tighter, running or probed, probed)
        return [_unless_chaotic(node, item) for item in found]

    def _run(self, node: ir.Node, inputs: Inputs) -> list[Estimate]:
        try:
            return run_subgraphs(self, node, inputs, self.evaluator.opset)
        except (InputError, IndexError, ValueError) as error:
            raise NoReference(f"the inputs of {describe(node)} do not fit: {error}") from error

    def runner(self, body: ir.Graph, carried: Mapping[int, int]) -> _Trip:
        if self.probing:
            return _ProbedTrips(self, body, carried)
        return lambda inputs: self.estimate_body(body, inputs)

    def item(self, contents: Array) -> Estimate:
        return Estimate(contents)

    def contents(self, item: Estimate) -> Array:
        return item.value

    def decided(self, item: Estimate) -> Array:
        if item.unbounded or (item.error is not None and item.error.any()):
            raise NoReference(
                item.unbounded or "rounding can change which subgraph runs, or how often"
            )
        return item.value

    def moved(self, move: Callable[..., Any], *items: Estimate) -> Estimate:
        return moved(move, *items)


class _ProbedTrips:
    """Bounds each trip as if the floats that it is handed were exact.

    Disturbed copies of those go through the body too, and show what the earlier trips' errors add.
    """

    def __init__(
        self, machine: SubgraphEstimator, body: ir.Graph, carried: Mapping[int, int]
    ) -> None:
        self._machine, self._body, self._carried = machine, body, carried
        self._probes, self._copies = Probes(), dict[int, Array]()
        outer = {value for node in body for value in reads(node) if value.graph is not body}
        found = {value: machine.lookup(value) for value in outer}
        self._scope = {value: _working(item) for value, item in found.items() if item}

    def __call__(self, inputs: Sequence[Estimate]) -> list[Estimate]:
        exact = [
            dataclasses.replace(item, error=np.zeros(())) if index in self._copies else item
            for index, item in enumerate(inputs)
        ]
        results = self._machine.estimate_body(self._body, exact)
        runs = [self._run_copy(inputs, copy) for copy in range(PROBES if self._copies else 0)]
        columns = list(zip(*runs, strict=True)) or [(item.value,) * PROBES for item in results]
        self._copies = {
            index: self._probes.disturbed(index, np.stack(columns[output]), full_error(item))
            for index, output in self._carried.items()
            if (item := results[output]).is_float
        }
        return list(map(_with_reach, results, columns)) if runs else results

    def _run_copy(self, inputs: Sequence[Estimate], copy: int) -> list[Array]:
        arrays = [
            np.asarray(self._copies[index][copy]) if index in self._copies else _working(item)
            for index, item in enumerate(inputs)
        ]
        return self._machine.evaluator.run_body(self._body, self._scope, arrays)


def _working(item: Estimate) -> Array:
    return widened(item.value) if item.activation else item.value


def _with_reach(item: Estimate, copies: Sequence[Array]) -> Estimate:
    def total(value: Array, error: Array, *others: Array) -> Array:
        return np.asarray(error + reach(np.stack(others), value))

    error = each_tensor(total, item.value, full_error(item), *copies)
    certain = isinstance(error, np.ndarray) and not item.is_float and not error.any()
    return dataclasses.replace(item, error=None if certain else error)


def _is_tight(item: Estimate) -> bool:
    item = packed_estimate(item)
    if item.error is None or not is_float_array(item.value):
        return item.error is None
    return bool(item.error.max(initial=0) <= _TIGHT * np.abs(item.value).max(initial=0))


def _tighter(running: Estimate, probed: Estimate) -> Estimate:
    if running.error is None or running.unbounded:
        return running
    return dataclasses.replace(
        probed, error=each_tensor(np.fmin, *map(full_error, (running, probed)))
    )


def _unless_chaotic(node: ir.Node, item: Estimate) -> Estimate:
    whole = packed_estimate(item)
    if whole.error is None or not Expectation(whole.value, whole.error).proves_nothing():
        return item
    reason = f"the steps of {describe(node)} amplify rounding until it exceeds the values"
    return dataclasses.replace(item, error=None, unbounded=item.unbounded or reason)
