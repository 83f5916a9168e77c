"""Walks a graph once, from recorded tensor to recorded tensor.

A recorded tensor is judged and then believed, so a fault is blamed on its own node and no other.
One that is missing is estimated, with an error that the next recorded tensor allows for.
A branch of an If whose tensors were recorded is walked like the main graph.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import input_dependent, operands, reachable, reads
from ortgrad.graphs.ir.subgraphs import branch_nodes
from ortgrad.graphs.reference.evaluate import Evaluator, NoReference
from ortgrad.graphs.runtime.footprint import last_uses
from ortgrad.opset.core.memory import REFERENCE_BYTES, require_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import DOMAIN
from ortgrad.opset.core.table import (
    attributes_of,
    describe,
    has_trait,
    operator_of,
    record_of,
    subgraphs_of,
)
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.problems.strings import format_problem
from ortgrad.opset.standard.reference.sequences import NOTHING
from ortgrad.tools.compare import Comparison
from ortgrad.tools.validate.replay import containers
from ortgrad.tools.validate.replay.estimate import Estimate, estimate_node
from ortgrad.tools.validate.replay.expectation import Expectation, worst
from ortgrad.tools.validate.replay.fusions import fusible_groups
from ortgrad.tools.validate.replay.recurrences import SubgraphEstimator, estimate_layer
from ortgrad.tools.validate.replay.rounding import Inputs, Rounding
from ortgrad.tools.validate.replay.taint import reached_by_nan

_INT64 = ir.DataType.INT64


@dataclasses.dataclass(frozen=True)
class Finding:
    """Holds the comparison for one span: `node`, and the unrecorded nodes that lead to it.

    Outputs are keyed by their index.
    """

    node: ir.Node
    span: list[ir.Node]  # In order, with the nodes that only prepare constants and shapes.
    carriers: list[ir.Node]  # Those of the span that activations pass through.
    inputs: Inputs
    got: Mapping[int, Array]
    expectations: Mapping[int, Expectation]
    output: int
    comparison: Comparison


@dataclasses.dataclass(frozen=True)
class Skipped:
    node: ir.Node
    reason: str


class Walk:
    def __init__(self, model: ir.Model, trace: Mapping[str, Array], rounding: Rounding) -> None:
        for name, array in trace.items():
            size = getattr(array, "size", 0) * REFERENCE_BYTES
            require_memory(f"the reference for {name!r}", size)
        self._trace: dict[str, Any] = {k: NOTHING if v is None else v for k, v in trace.items()}
        self._graphs = _recorded_graphs(model.graph, trace)
        self.nodes = [node for node in branch_nodes(model.graph) if node.graph in self._graphs]
        self._rounding = rounding
        self._masks = dict(trace)
        self._evaluator = Evaluator(model.opset_imports, self._masks)
        walk = weakref.proxy(self)  # A cycle would keep the trace alive after the walk.
        self._subgraphs = SubgraphEstimator(
            self._evaluator,
            functools.partial(Walk._lookup, walk),
            functools.partial(Walk._estimate_body, walk),
        )
        self._estimates: dict[ir.Value, Estimate | str] = {}  # A string says why there is none.
        self._order = {node: index for index, node in enumerate(model.graph.all_nodes())}
        self._estimated: set[ir.Node] = set()
        self._forgotten: set[ir.Value] = set()
        self._activations = activations(model.graph)

    def recorded(self, node: ir.Node) -> dict[int, Array]:
        """Returns the node's outputs that the trace holds, by index, each as one array."""
        return {
            index: containers.packed(contents)
            for index, value in enumerate(node.outputs)
            if (contents := self._recorded_value(value)) is not None
        }

    def ran(self, node: ir.Node) -> bool:
        """Returns whether a node is known to have run. In a subgraph it need not have."""
        return node.graph in self._graphs or node in self._estimated

    def findings(self, targets: Set[ir.Node]) -> Iterator[tuple[ir.Node, Finding | Skipped | None]]:
        """Yields each of `nodes` with an item, which is None unless the node is a target.

        Each target must have a recorded output.
        """
        needed: set[ir.Value] = set()
        for node in reversed(self.nodes):
            if node in targets or not needed.isdisjoint(node.outputs):
                sources = (*reads(node), *computed_from(node))
                needed.update(v for v in sources if self._recorded_value(v) is None)
        dying = last_uses(self.nodes)
        for node in self.nodes:
            finding: Finding | Skipped | None
            with np.errstate(all="ignore"):
                if not needed.isdisjoint(node.outputs):
                    self._estimate(node)
                try:
                    finding = self._judge(node) if node in targets else None
                except NoReference as reason:
                    finding = Skipped(node, str(reason))
            yield node, finding
            for value in dying[node]:
                if not value.is_graph_output():
                    self._forget(value)

    def problem(self, node: ir.Node) -> str | None:
        """Returns the problem string of a public operator's node, while the walk is at it."""
        operator = operator_of(node)
        if operator is None or operator.domain != DOMAIN:
            return None
        try:
            inputs = list(map(self._lookup, node.inputs))
        except NoReference:
            return None
        arrays = [
            None if value is None or item is None else self._rounding.typed(port, value, item.value)
            for port, value, item in zip(operator.inputs, node.inputs, inputs, strict=False)
        ]
        return format_problem(operator, attributes_of(node), arrays)

    def _forget(self, value: ir.Value) -> None:
        """Frees an estimate that no later node reads.

        Its shape is kept, and so is any vector, because problem strings need those.
        """
        found = self._estimates.get(value)
        if isinstance(found, Estimate) and getattr(found.value, "ndim", 0) > 1:
            blank = np.broadcast_to(np.zeros((), found.value.dtype), found.value.shape)
            self._estimates[value] = Estimate(blank)
            self._forgotten.add(value)

    def _recorded_value(self, value: ir.Value) -> Array | None:
        """Returns a value's tensor from the trace, if it is there.

        A value in the body of a loop has none, since it has as many as there are trips.
        """
        fixed = value.is_initializer() and not value.is_graph_input()
        return (
            None if fixed or value.graph not in self._graphs else self._trace.get(value.name or "")
        )

    def _lookup(self, value: ir.Value | None) -> Estimate | None:
        if value is None:
            return None
        if (array := self._recorded_value(value)) is not None:
            return Estimate(array, None, value in self._activations)
        if value.const_value is not None and value.producer() is None:
            return Estimate(tensor_array(value.const_value))
        found = self._estimates.get(value, f"{value.name!r} was not recorded")
        if isinstance(found, str):
            raise NoReference(found)
        return found

    def _estimate(self, node: ir.Node) -> None:
        self._estimated.add(node)
        try:
            inputs = self._rounding.uncertain(node, list(map(self._lookup, node.inputs)))
            for value, estimate in zip(node.outputs, self._compute(node, inputs), strict=False):
                varies = estimate.activation or value in self._activations
                marked = dataclasses.replace(estimate, activation=varies)
                self._estimates[value] = self._rounding.stored(value, marked)
        except NoReference as reason:
            self._estimates.update(dict.fromkeys(node.outputs, str(reason)))

    def _compute(
        self, node: ir.Node, inputs: Inputs, got: Mapping[int, Array] | None = None
    ) -> Sequence[Estimate]:
        if has_trait(node, Trait.BRANCHES | Trait.REPEATS):
            return self._subgraphs.estimate(node, inputs)
        if subgraphs_of(node):
            raise NoReference(f"{describe(node)} has subgraphs whose use is unknown")
        if containers.handles_containers(node, inputs):
            return containers.estimate_containers(self._evaluator, node, inputs)
        if has_trait(node, Trait.RECURRENT):
            return estimate_layer(node, inputs, (got or {}).get(0), self._rounding.narrow)
        return estimate_node(self._evaluator, node, inputs, self._rounding.rewrites, got)

    def _estimate_body(self, body: ir.Graph, inputs: Sequence[Estimate]) -> list[Estimate]:
        self._estimates.update(zip(body.inputs, inputs, strict=True))
        for node in () if body in self._graphs else body:
            self._estimate(node)
        return [estimate for estimate in map(self._lookup, body.outputs) if estimate]

    def _judge(self, node: ir.Node) -> Finding:
        got, given = self.recorded(node), list(map(self._lookup, node.inputs))
        best = None
        for inputs in self._readings(node, given, got):
            finding = self._compared(node, inputs, got)
            if best is None or finding.comparison.rank < best.comparison.rank:
                best = finding
            if finding.comparison.ok:
                break
        assert best is not None
        if not best.comparison.ok and not self._rounding.own and (fused := self._as_fused(best)):
            return fused
        span = self._span(node)
        carriers = [n for n in span if n is node or not self._activations.isdisjoint(n.outputs)]
        return dataclasses.replace(best, span=span, carriers=carriers)

    def _compared(self, node: ir.Node, inputs: Inputs, got: Mapping[int, Array]) -> Finding:
        """Compares the node's outputs with what these inputs give. The span is left empty."""
        estimates = list(map(containers.packed_estimate, self._compute(node, inputs, got)))
        values = [None if item is None else item.value for item in (*inputs, *self._outer(node))]
        reached = reached_by_nan(self._evaluator, node, values)
        expectations = {
            index: Expectation(
                np.asarray(estimates[index].value),
                self._rounding.bound(node, inputs, estimates[index], array),
                reached[index] if reached and estimates[index].is_float else None,
                estimates[index].unbounded,
            )
            for index, array in got.items()
        }
        return Finding(node, [], [], inputs, got, expectations, *worst(expectations, got))

    def _as_fused(self, failure: Finding) -> Finding | None:
        """Returns a finding that passes, if a kernel for a group of nodes explains the failure.

        Such a kernel works in float32, so nothing inside the group is allowed a narrow rounding.
        """
        inside = Rounding(follows_types=False)
        for group in fusible_groups(failure.node, self._activations, self._order):
            outer = {v for n in group for v in operands(n) if v.producer() not in group}
            if not self._forgotten.isdisjoint(outer):
                return None
            hidden: dict[ir.Value | None, Estimate] = {}
            try:
                for node in group:
                    given = [hidden.get(value) or self._lookup(value) for value in node.inputs]
                    inputs = inside.uncertain(node, given)
                    estimates = map(inside.stored, node.outputs, self._compute(node, inputs))
                    hidden.update(zip(node.outputs, estimates, strict=False))
                finding = self._compared(failure.node, inputs, failure.got)
            except NoReference:
                return None
            vague = any(e.unbounded or e.proves_nothing() for e in finding.expectations.values())
            if finding.comparison.ok and not vague:
                return dataclasses.replace(finding, span=self._span(failure.node), carriers=group)
        return None

    def _outer(self, node: ir.Node) -> Iterator[Estimate]:
        """Yields what is known of the values that the node's subgraphs read from outside."""
        for value in dict.fromkeys(reads(node)[len(operands(node)) :]):
            with contextlib.suppress(NoReference):
                yield from filter(None, [self._lookup(value)])

    def _readings(self, node: ir.Node, given: Inputs, got: Mapping[int, Array]) -> Iterator[Inputs]:
        if subgraphs_of(node):  # Its own nodes allow for what may have been rounded.
            yield given
            return
        if node.op_type != "Dropout" or 1 in got or 0 not in got:
            yield from self._rounding.readings(node, given)
            return
        # Without its mask, a Dropout shows what it drew by its zeros, unless it was optimised away.
        self._masks[node.outputs[-1].name or ""] = got[0] != 0
        yield from self._rounding.readings(node, given)
        yield from self._rounding.readings(node, given[:1])

    def _span(self, last: ir.Node) -> list[ir.Node]:
        """Returns `last` and the unrecorded nodes that it depends on, in graph order."""

        def unrecorded_sources(node: ir.Node) -> Iterator[ir.Node | None]:
            for value in computed_from(node):
                if value.producer() in self._estimated and self._recorded_value(value) is None:
                    yield value.producer()

        found = reachable([last], unrecorded_sources)
        return [*sorted(found - {last}, key=self._order.__getitem__), last]


def _recorded_graphs(graph: ir.Graph, trace: Mapping[str, Array]) -> set[ir.Graph | None]:
    """Returns the main graph, and each branch in which a tensor was recorded, at any depth."""
    found: set[ir.Graph | None] = {graph}
    for node in branch_nodes(graph):
        if any(v.name in trace for v in node.outputs) or not found.isdisjoint(subgraphs_of(node)):
            found.add(node.graph)
    return found


def computed_from(node: ir.Node) -> list[ir.Value]:
    """Returns the node's inputs, and the results of its subgraphs."""
    return [*operands(node), *(value for graph in subgraphs_of(node) for value in graph.outputs)]


def activations(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that depend on the contents of the model's inputs, not only on shapes.

    An int64 input may be a size, so it counts only from where it picks the rows of a table.
    """
    found = {
        value for value in graph.inputs if not value.is_initializer() and value.dtype != _INT64
    }
    fed = input_dependent(graph)

    def is_table(value: ir.Value) -> bool:
        return value not in fed and value.dtype != _INT64 and len(value.shape or ()) > 1

    for node in graph.all_nodes():
        looks_up = not fed.isdisjoint(node.outputs) and any(map(is_table, operands(node)))
        if record_of(node).reads != 0 and (looks_up or not found.isdisjoint(reads(node))):
            found.update(node.outputs)
            found.update(v for body in subgraphs_of(node) for v in body.inputs if v.dtype != _INT64)
    return found
