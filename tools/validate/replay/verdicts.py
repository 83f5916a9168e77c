"""Turns findings about one recorded run into a verdict for each node of the user's file."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from ortgrad.graphs.convert.api import Conversion
from ortgrad.graphs.ir.provenance import origins
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import subgraphs_of
from ortgrad.tools.report import Evidence, NodeResult
from ortgrad.tools.text import count
from ortgrad.tools.validate.replay.cross_check import result_of, unchecked
from ortgrad.tools.validate.replay.evidence import collect_evidence
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.replay.walk import Finding, Skipped, Walk

Progress = Callable[[int, int], None]


def ticker(progress: Progress | None, total: int) -> Callable[[], None]:
    """Returns a function that reports one more of `total` steps as done."""
    done = itertools.count(1)
    return lambda: progress(next(done), total) if progress else None


class Verdicts:
    """Replays one recorded run, and keeps a verdict for each node.

    It judges the nodes that are `wanted` and have an output in `trace`, and does not keep the
    trace. `tick` is called once for each node of the graph.
    """

    def __init__(
        self,
        conversion: Conversion,
        trace: Mapping[str, Array],
        rounding: Rounding,
        tick: Callable[[], None],
        wanted: Callable[[ir.Node], bool] = lambda node: True,
    ) -> None:
        self._model, self._op_types = conversion.model, conversion.op_types
        self._own = rounding.own
        self._results: dict[ir.Node, NodeResult] = {}
        self._failed_on_own_output: set[ir.Node] = set()
        self._evidence: Evidence | None = None
        self._evidence_is_about: tuple[str, ...] = ()

        walk = Walk(self._model, trace, rounding)
        targets = {node for node in walk.nodes if wanted(node) and walk.recorded(node)}
        for node, finding in walk.findings(targets):
            if isinstance(finding, Skipped):
                self._results.setdefault(finding.node, unchecked(finding.reason))
            elif finding is not None:
                self._enter(finding, walk)
                if finding.node in self._failed_on_own_output and self._evidence is None:
                    self._evidence = collect_evidence(self._model, finding, trace)
                    self._evidence_is_about = self._users_names(finding.carriers)
            if node.graph is self._model.graph:
                tick()
        self._idle: set[ir.Node] = set()
        for node in self._model.graph.all_nodes():
            self._note_idle_nodes(node, walk)

    def by_users_node(self) -> dict[str, NodeResult]:
        """Returns the result for each node of the user's file, by name.

        A Cast or other helper from conversion counts as part of the node that it serves.
        """
        merged = {}
        for name, nodes in self._parts().items():
            results = list(map(self._result, nodes))
            result = next((each for each in results if each.verdict == "fail"), results[0])
            op_type = self._op_types.get(name, nodes[0].op_type)
            merged[name] = dataclasses.replace(result, name=name, op_type=op_type)
        return merged

    def op_types_by_users_node(self) -> dict[str, tuple[str, ...]]:
        parts = self._parts().items()
        return {name: tuple(dict.fromkeys(n.op_type for n in nodes)) for name, nodes in parts}

    def unproved(self) -> dict[str, str]:
        """Returns the reason for each user's node that was replayed but stayed unchecked."""
        return {
            name: result.detail
            for node, result in self._results.items()
            if result.verdict == "unchecked"
            for name in self._users_names([node])
        }

    def evidence(self, about: str | None = None) -> Evidence | None:
        """Returns the first failure's reproducer, or None if it is not of the node `about`."""
        return self._evidence if about in (None, *self._evidence_is_about) else None

    def _note_idle_nodes(self, node: ir.Node, walk: Walk) -> None:
        """Leaves out the nodes of a branch that was not taken, or of a loop that made no trip."""
        if not subgraphs_of(node) or self._result(node).verdict == "unchecked":
            return
        inner = (each for graph in subgraphs_of(node) for each in graph.all_nodes())
        idle = [each for each in inner if not walk.ran(each)]
        self._idle.update(idle)
        if idle and not (result := self._results[node]).detail:
            detail = (
                f"{count(len(self._users_names(idle)), 'node')} in it did not run on these inputs"
            )
            self._results[node] = dataclasses.replace(result, detail=detail)

    def _parts(self) -> dict[str, list[ir.Node]]:
        """Returns the nodes that do the work of each user's node, led by the one of its name."""
        parts: dict[str, list[ir.Node]] = {}
        for node in self._model.graph.all_nodes():
            for name in () if node in self._idle else self._users_names([node]):
                nodes = parts.setdefault(name, [])
                nodes.insert(0 if name == node.name else len(nodes), node)
        return parts

    def _users_names(self, nodes: Iterable[ir.Node]) -> tuple[str, ...]:
        names = (name for node in nodes for name in origins(node))
        return tuple(dict.fromkeys(map(self._users_name, names)))

    def _users_name(self, name: str) -> str:
        stem = name
        while stem and stem not in self._op_types:
            stem = stem.rpartition("/")[0]
        return stem or name

    def _result(self, node: ir.Node) -> NodeResult:
        where = "later" if node.graph is self._model.graph else "inside its subgraph"
        return self._results.get(node) or unchecked(f"no tensor {where} could be judged")

    def _enter(self, finding: Finding, walk: Walk) -> None:
        result = result_of(finding, always_cross_check=self._own)
        names = self._users_names(finding.carriers)
        span, failed = names if len(names) > 1 else (), result.verdict == "fail"
        if failed:
            self._failed_on_own_output.add(finding.node)
        for node in finding.carriers if failed else finding.span:
            if self._replaces(node, result, finding):
                problem = walk.problem(node)
                self._results[node] = dataclasses.replace(result, span=span, problem=problem)

    def _replaces(self, node: ir.Node, result: NodeResult, finding: Finding) -> bool:
        """Returns whether a new result replaces the one that the node has.

        A node can lie in several spans. A span that passes clears the node's failure, unless the
        node's own output was the wrong one.
        """
        before = self._results.get(node)
        if before is None or before.verdict == "unchecked":
            return True
        if result.verdict == "pass":
            return before.verdict == "fail" and node not in self._failed_on_own_output
        return result.verdict == "fail" and node is finding.node
