"""Puts one finding into words, with the opinion of ORT's own kernels where they can be asked."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ortgrad.opset.numerics import Array
from ortgrad.opset.table import operator_of
from ortgrad.tools.report import Element, NodeResult, Party
from ortgrad.tools.validate.replay.expectation import agrees_with_ort, ask_ort, worst
from ortgrad.tools.validate.replay.walk import Finding

_ODD_ONES = {
    "subject": "the reference and ORT agree against it",
    "reference": "ORT agrees with it, so the reference may be wrong",
    None: "the reference and ORT do not agree either",
}


def unchecked(reason: str) -> NodeResult:
    return NodeResult("", "", "unchecked", detail=reason)


def result_of(finding: Finding, *, always_ask_ort: bool) -> NodeResult:
    """It has no name yet. By default, ORT is asked only about a failure."""
    comparison, tensor = finding.comparison, finding.node.outputs[finding.output].name or ""
    if comparison.ok and (reason := _why_nothing_is_proved(finding)):
        return unchecked(reason)
    element = comparison.worst and Element(tensor, *comparison.worst)
    result = NodeResult("", "", "pass", comparison.ratio, worst=element)
    if comparison.ok:
        return _with_orts_opinion(finding, result) if always_ask_ort else result
    result = dataclasses.replace(result, verdict="fail", detail=f"{tensor!r} {comparison.detail}")
    return _with_orts_opinion(finding, result)


def _with_orts_opinion(finding: Finding, result: NodeResult) -> NodeResult:
    operator = operator_of(finding.node)
    exact = not any(item and (item.error is not None or item.unbounded) for item in finding.inputs)
    if operator is None or not exact:
        return result
    ort = ask_ort(finding.node, operator, finding.inputs, list(finding.got))
    if ort is None:
        return result
    # ORT's kernels may spread a NaN further than ours promise to, which is no fault of the subject.
    lenient = {
        index: each if each.reached is None else dataclasses.replace(each, reached=np.array(True))
        for index, each in finding.expectations.items()
    }
    comparison = worst(lenient, ort)[1]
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
    if expectation.unbounded:
        return expectation.unbounded
    judged = expectation.judged(finding.got[finding.output])
    if judged is not None and judged.size and not judged.any():
        return "NaN or Inf in its inputs reaches all of its output"
    if len(finding.carriers) > 1 and expectation.proves_nothing():
        return "its span is so long that the bound exceeds the values; record more tensors"
    return None
