"""Turns findings about the graph that ran into a verdict for each node of the user's file."""

import dataclasses
from collections.abc import Callable, Mapping

import onnx_ir as ir

from ortgrad.opset.memory import REFERENCE_BYTES, require_memory
from ortgrad.opset.numerics import Array
from ortgrad.opset.table import operator_of
from ortgrad.tools.replay.evidence import collect_evidence
from ortgrad.tools.replay.judge import agrees_with_ort, ask_ort, worst
from ortgrad.tools.replay.rounding import Rounding
from ortgrad.tools.replay.walk import Finding, Skipped, Walk
from ortgrad.tools.report import Element, Evidence, NodeResult, Party

Progress = Callable[[int, int], None]

_ODD_ONES = {
    "subject": "the reference and ORT agree against it",
    "reference": "ORT agrees with it, so the reference may be wrong",
    None: "the reference and ORT do not agree either",
}


class Verdicts:
    """`own` says that the tensors come from our kernels, so ORT's are always asked as well."""

    def __init__(self, model: ir.Model, op_types: Mapping[str, str], *, own: bool) -> None:
        self._model = model
        self._op_types = op_types
        self._own = own
        self._results: dict[ir.Node, NodeResult] = {}
        self.evidence: Evidence | None = None

    def judge(
        self,
        trace: Mapping[str, Array],
        rounding: Rounding,
        progress: Progress | None = None,
        wanted: Callable[[ir.Node], bool] = lambda node: True,
    ) -> None:
        """May be called again with another trace of the same run. A failure then stands."""
        for name, array in trace.items():
            require_memory(
                f"the reference for {name!r}", getattr(array, "size", 0) * REFERENCE_BYTES
            )
        walk, earlier = Walk(self._model, trace, rounding), dict(self._results)
        total = sum(bool(walk.recorded(node)) for node in self._model.graph)
        for done, finding in enumerate(walk.findings(wanted), 1):
            if isinstance(finding, Skipped):
                unchecked = NodeResult("", "", "unchecked", detail=finding.reason)
                self._results.setdefault(finding.node, unchecked)
            else:
                self._enter(finding, trace, earlier, walk)
            if progress is not None:
                progress(done, total)

    def by_users_node(self) -> tuple[NodeResult, ...]:
        """A Cast or other helper from conversion counts as part of the node that it serves."""
        parts: dict[str, list[NodeResult]] = {}
        op_types: dict[str, str] = {}
        for node in self._model.graph.all_nodes():
            where = "later" if node.graph is self._model.graph else "inside its subgraph"
            missing = NodeResult("", "", "unchecked", detail=f"no tensor {where} could be judged")
            name = self._users_name(node)
            op_types.setdefault(name, self._op_types.get(name, node.op_type))
            results = parts.setdefault(name, [])
            results.insert(
                0 if name == node.name else len(results), self._results.get(node, missing)
            )
        merged = []
        for name, results in parts.items():
            result = next((each for each in results if each.verdict == "fail"), results[0])
            merged.append(dataclasses.replace(result, name=name, op_type=op_types[name]))
        return tuple(merged)

    def _users_name(self, node: ir.Node) -> str:
        name = stem = node.name or ""
        while stem and stem not in self._op_types:
            stem = stem.rpartition("/")[0]
        return stem or name

    def _enter(
        self,
        finding: Finding,
        trace: Mapping[str, Array],
        earlier: Mapping[ir.Node, NodeResult],
        walk: Walk,
    ) -> None:
        result = self._result(finding)
        if result.verdict == "fail" and self.evidence is None:
            self.evidence = collect_evidence(self._model, finding, trace)
        for node in finding.carriers if result.verdict == "fail" else finding.span:
            before = self._results.get(node)
            if node in earlier and earlier[node].verdict != "unchecked":
                replaces = result.verdict == "fail" != earlier[node].verdict
            elif before is None or before.verdict == "unchecked":
                replaces = True
            else:  # In two spans: one that passes clears it, unless it failed on its own output.
                replaces = result.verdict == "pass" and before.span[-1:] not in ((), (node.name,))
                replaces |= result.verdict == "fail" and node is finding.node
            if replaces:
                self._results[node] = dataclasses.replace(result, problem=walk.problem(node))

    def _result(self, finding: Finding) -> NodeResult:
        comparison, tensor = finding.comparison, finding.node.outputs[finding.output].name or ""
        names = tuple(dict.fromkeys(map(self._users_name, finding.carriers)))
        span = names if len(names) > 1 else ()
        if comparison.ok and (reason := _why_nothing_is_proved(finding)):
            return NodeResult("", "", "unchecked", detail=reason, span=span)
        element = comparison.worst and Element(tensor, *comparison.worst)
        result = NodeResult("", "", "pass", comparison.ratio, worst=element, span=span)
        if not comparison.ok:
            result = dataclasses.replace(
                result, verdict="fail", detail=f"{tensor!r} {comparison.detail}"
            )
        return self._with_orts_opinion(finding, result)

    def _with_orts_opinion(self, finding: Finding, result: NodeResult) -> NodeResult:
        operator = operator_of(finding.node)
        exact = all(item is None or item.error is None for item in finding.inputs)
        if operator is None or not exact or not (self._own or result.verdict == "fail"):
            return result
        ort = ask_ort(finding.node, operator, finding.inputs, list(finding.got))
        if ort is None:
            return result
        comparison = worst(finding.expectations, ort)[1]
        odd = _odd_one_out(finding, ort, ort_ok=comparison.ok)
        result = dataclasses.replace(result, ort_ratio=comparison.ratio, odd_one_out=odd)
        if odd == "ort":
            detail = f"it matches the reference, but ORT's own result {comparison.detail}"
            return dataclasses.replace(result, verdict="fail", detail=detail)
        if result.verdict == "fail":
            return dataclasses.replace(result, detail=f"{result.detail}; {_ODD_ONES[odd]}")
        return result


def _odd_one_out(finding: Finding, ort: Mapping[int, Array], *, ort_ok: bool) -> Party | None:
    """The one of the three that the other two agree against."""
    if finding.comparison.ok:
        return None if ort_ok else "ort"
    if ort_ok:
        return "subject"
    return "reference" if agrees_with_ort(finding.expectations, finding.got, ort) else None


def _why_nothing_is_proved(finding: Finding) -> str | None:
    expectation = finding.expectations[finding.output]
    judged = expectation.judged(finding.got[finding.output])
    if judged is not None and judged.size and not judged.any():
        return "NaN or Inf in its inputs reaches all of its output"
    if len(finding.carriers) > 1 and expectation.proves_nothing():
        return "its span is so long that the bound exceeds the values; record more tensors"
    return None
