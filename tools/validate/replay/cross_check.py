"""Turns one finding into a node's result, and cross-checks it with ORT's own kernels.

With three parties, which are the backend under test, the reference and ORT, a disagreement shows
which of them is the odd one out.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.ir.single_node import by_port, single_node_model
from ortgrad.graphs.quantization.exact import likely_cause
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array, is_float, widen
from ortgrad.opset.core.operator import Operator, Role
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.tools.report import Element, NodeResult, Party
from ortgrad.tools.validate.replay.estimate import Estimate
from ortgrad.tools.validate.replay.expectation import Expectation, worst
from ortgrad.tools.validate.replay.walk import Finding

_ODD_ONES = {
    "subject": "the reference and ORT agree against it",
    "reference": "ORT agrees with it, so the reference may be wrong",
    None: "the reference and ORT do not agree either",
}


def unchecked(reason: str) -> NodeResult:
    return NodeResult("", "", "unchecked", detail=reason)


def result_of(finding: Finding, *, always_cross_check: bool) -> NodeResult:
    """Returns the result for a finding, with the node's name and operator still blank.

    Only a failure is cross-checked with ORT, unless `always_cross_check` is set.
    """
    comparison, tensor = finding.comparison, finding.node.outputs[finding.output].name or ""
    if comparison.ok and (reason := _why_nothing_is_proved(finding)):
        return unchecked(reason)
    element = comparison.worst and Element(tensor, *comparison.worst)
    result = NodeResult("", "", "pass", comparison.ratio, worst=element)
    if comparison.ok:
        return _cross_checked(finding, result) if always_cross_check else result
    detail = f"{tensor!r} {comparison.detail}"
    # Our own runs avoid these faults of ORT's quantised kernels, and are always cross-checked.
    if not always_cross_check and (
        cause := next(filter(None, map(likely_cause, finding.span)), "")
    ):
        detail += f"; a likely cause: {cause}"
    result = dataclasses.replace(result, verdict="fail", detail=detail)
    return _cross_checked(finding, result)


def _cross_checked(finding: Finding, result: NodeResult) -> NodeResult:
    """Adds ORT's own error to the result, if the node is ours and its inputs are known exactly."""
    operator = operator_of(finding.node)
    exact = not any(item and (item.error is not None or item.unbounded) for item in finding.inputs)
    if operator is None or not exact:
        return result
    ort = _run_on_ort(finding.node, operator, finding.inputs, list(finding.got))
    if ort is None:
        return result
    # ORT is judged leniently around a NaN. Its kernels may spread one further than ours promise to,
    # which is no fault of the backend under test.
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
    """Returns the party that the other two agree against, if there is one."""
    if finding.comparison.ok:
        return None if ort_ok else "ort"
    if ort_ok:
        return "subject"
    return "reference" if _agrees_with_ort(finding.expectations, finding.got, ort) else None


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


def _run_on_ort(
    node: ir.Node, operator: Operator, inputs: Sequence[Estimate | None], wanted: Sequence[int]
) -> dict[int, Array] | None:
    """Returns the node's outputs from ORT's standard kernels, or None if they refuse it."""
    arrays = [None if item is None else item.value for item in inputs]
    data = arrays[0]
    assert data is not None
    data_type = data.dtype if data.itemsize < 4 else np.dtype(np.float32)
    typed = [
        array.astype(data_type if port.role is Role.DATA else np.float32)
        if array is not None and is_float(array.dtype)
        else array
        for port, array in zip(operator.inputs, arrays, strict=False)
    ]
    known = [None if array is None else ValueInfo.of_array(array) for array in typed]
    names = [operator.outputs[index].name for index in wanted]
    # One thread is used, because a pool costs more to start and stop than it saves.
    options = session_options(None, threads=1)
    try:
        model = lower_model(single_node_model(operator, attributes_of(node), known, names))
        results = Runner(model, options).run(names, by_port(operator, typed))
    except InputError:
        return None
    return dict(zip(wanted, results, strict=True))


def _agrees_with_ort(
    expectations: Mapping[int, Expectation], got: Mapping[int, Array], ort: Mapping[int, Array]
) -> bool:
    """Returns whether the backend's outputs are as close to ORT's as two correct results must be.

    That is within twice the bound of each other.
    """
    around_ort = {
        index: dataclasses.replace(each, value=widen(ort[index]), bound=2 * each.bound)
        for index, each in expectations.items()
        if ort[index].shape == each.value.shape
    }
    return len(around_ort) == len(got) and worst(around_ort, got)[1].ok
