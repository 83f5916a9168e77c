"""Writes what the finite differences found into a report, under the names of the user's nodes."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.api import gradient_name
from ortgrad.opset.core.shapes import show
from ortgrad.tools.report import Element, Evidence, NodeResult, Report
from ortgrad.tools.validate.gradient_check.differences import WrongElement
from ortgrad.tools.validate.gradient_check.evidence import rule_evidence
from ortgrad.tools.validate.gradient_check.node_rules import RuleFault, UncheckedRule
from ortgrad.tools.validate.gradient_check.whole_model import WholeFault


@dataclasses.dataclass
class RuleVerdicts:
    """Collects the nodes whose gradient rule is wrong or unchecked.

    It also keeps the evidence of the first wrong one.
    """

    op_types: Mapping[str | None, str]  # The operator of each node in the user's file, by name.
    nodes: dict[str, NodeResult] = dataclasses.field(default_factory=dict)
    first: str | None = None
    evidence: Evidence | None = None

    def add_rules(
        self, model: ir.Model, results: Iterable[RuleFault | UncheckedRule | None]
    ) -> None:
        for result in filter(None, results):
            node = result.rule.node
            entry = NodeResult(
                node.name or "", self.op_types.get(node.name, node.op_type), "unchecked"
            )
            if isinstance(result, UncheckedRule):
                detail = f"its gradient rule was not checked: {result.reason}"
                self.nodes[entry.name] = dataclasses.replace(entry, detail=detail)
                continue
            self.nodes[entry.name] = _failure(entry, result, locate=self.first is None)
            if self.first is None:
                self.first, self.evidence = entry.name, rule_evidence(model, result)

    def add_whole(self, fault: WholeFault) -> None:
        """Blames a wrong whole gradient on the node that outputs it, since no rule failed."""
        node, name = fault.gradient.producer(), fault.gradient.name or ""
        assert node is not None
        cause = "every rule is right, so ortgrad assembled the gradient wrongly"
        if self.nodes:
            cause = f"an unchecked rule may be wrong, such as that of {next(iter(self.nodes))!r}"
        detail = f"{name!r} differs from a finite difference of the whole model; {cause}"
        worst = _element(name, fault.shape, fault.element)
        self.first = node.name or ""
        self.nodes[self.first] = NodeResult(
            self.first, node.op_type, "fail", fault.ratio, detail=detail, worst=worst
        )

    def merged_into(self, report: Report) -> Report:
        nodes = [_merged(node, self.nodes.get(node.name)) for node in report.nodes]
        listed = {node.name for node in nodes}
        nodes += (node for name, node in self.nodes.items() if name not in listed)
        merged = dataclasses.replace(report, nodes=tuple(nodes))
        if merged.first_failure == report.first_failure:
            return merged
        return dataclasses.replace(merged, evidence=self.evidence)


def _merged(arithmetic: NodeResult, rule: NodeResult | None) -> NodeResult:
    """Combines a node's result from the replay with the result for its gradient rule."""
    if rule is None:
        return arithmetic
    if arithmetic.verdict == "fail" and rule.verdict == "fail":
        return dataclasses.replace(arithmetic, detail=f"{arithmetic.detail}; also, {rule.detail}")
    if arithmetic.verdict == "fail":
        return arithmetic
    return dataclasses.replace(rule, runs_as=arithmetic.runs_as)


def _failure(entry: NodeResult, fault: RuleFault, *, locate: bool) -> NodeResult:
    """Describes a wrong rule. With `locate`, it also finds one wrong element.

    That is optional because it takes dozens of runs of the node.
    """
    value, x, probe = fault.value, fault.tensors[fault.value], fault.probe
    inputs, port = fault.rule.node.inputs, repr(value.name)
    port = f"input {inputs.index(value)}, {port}" if value in inputs else port
    ratio, worst = math.inf if probe is None else probe.ratio, None
    if probe is None:
        detail = f"gives the shape {show(fault.shape)}, not {show(x.shape)}, for {port}"
    elif not fault.rule.parts[value]:
        detail = f"gives no gradient for {port}, but its output depends on that"
    elif not math.isfinite(probe.claimed):
        detail = f"gives NaN or Inf for {port}, where the derivative is finite"
    else:
        length = float(np.linalg.norm(probe.direction))
        slopes = (each / length for each in (probe.claimed, probe.measured, probe.tolerance))
        detail = (
            "is wrong for {}: it gives a slope of {:.7g}, and a finite difference {:.7g} ± {:.1g}"
        )
        detail = detail.format(port, *slopes)
    if probe is not None and locate:
        with np.errstate(all="ignore"):
            element = probe.wrong_element()
        if (worst := _element(gradient_name(value.name), x.shape, element)) is not None:
            detail += f"; the input is {probe.x[element.index]:.6g} at {list(worst.index)}"
    detail = f"its gradient rule {detail}"
    return dataclasses.replace(entry, verdict="fail", ratio=ratio, detail=detail, worst=worst)


def _element(name: str, shape: tuple[int, ...], element: WrongElement) -> Element | None:
    """Returns the element for the report, or None if it lies within its own bound.

    That happens when a small error in many elements is too small to show in any one.
    """
    if abs(element.got - element.expected) <= element.bound:
        return None
    index = tuple(map(int, np.unravel_index(element.index, shape)))
    return Element(name, index, element.got, element.expected, element.bound)
