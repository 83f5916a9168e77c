"""Implements `ortgrad.testing`: the validator's comparisons as assertions for any test runner."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import ModelSource
from ortgrad.graphs.runtime.arrays import is_cupy, native_array
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import OPERATORS
from ortgrad.opset.problems.strings import format_problem
from ortgrad.tools.cases.check import validate_case
from ortgrad.tools.compare import compare
from ortgrad.tools.report import NodeResult, Report
from ortgrad.tools.text import printable
from ortgrad.tools.validate.api import validate

_MOST_SHOWN = 5


def assert_valid(
    model: ModelSource, feeds: Mapping[str, Array] | None = None, **options: Any
) -> Report:
    """Assert that `ortgrad.validate` passes with these arguments, and return its report."""
    __tracebackhide__ = True  # pytest then points at the caller's line.
    return _passed(validate(model, feeds, **options))


def assert_case(folder: str | os.PathLike[str], **options: Any) -> Report:
    """Assert that a backend-test folder passes, stored outputs included, and return the report."""
    __tracebackhide__ = True
    return _passed(validate_case(folder, **options))


def assert_operator(
    op_type: str, inputs: Sequence[Any], outputs: Any, /, **attributes: Any
) -> None:
    """Assert that `outputs` lie within the derived bound of one operator's float64 reference.

    `inputs` and `outputs` follow the operator's ports, with None for those that are left out.
    A single output may be given by itself.
    """
    __tracebackhide__ = True
    require(op_type in OPERATORS, f"there is no {op_type!r}; there are {', '.join(OPERATORS)}")
    operator = OPERATORS[op_type]
    with blame(op_type):
        require(
            isinstance(inputs, list | tuple), "inputs must be a list, in the order of its ports"
        )
        arrays = [_on_host(array) for array in inputs]
        for index, port in enumerate(operator.inputs[: len(arrays)]):
            if isinstance(inputs[index], list | tuple):  # A plain list holds sizes or scales.
                arrays[index] = np.array(
                    inputs[index], port.role.allowed(ir.DataType.FLOAT)[0].numpy()
                )
        results = list(map(_on_host, outputs if isinstance(outputs, list | tuple) else [outputs]))
        most = len(operator.outputs)
        require(len(results) <= most, f"it has at most {most} outputs, not {len(results)}")
        require(any(result is not None for result in results), "no output was given")
        known = [None if array is None else ValueInfo.of_array(array) for array in arrays]
        declared = operator.infer(attributes, known)
        expected = operator.reference(attributes, arrays)
    bounds = operator.bounds(attributes, arrays, expected)

    faults = []
    for port, got, wanted, value, bound in zip(
        operator.outputs, results, declared, expected, bounds, strict=False
    ):
        if got is None:
            continue
        if wanted.dtype is not None and got.dtype != wanted.dtype.numpy():
            faults.append(f"{port.name} has type {got.dtype}, not {wanted.dtype.numpy()}")
        elif not (result := compare(got, value, bound)).ok:
            faults.append(f"{port.name} {result.detail}{_times(result.ratio)}")
    if faults:
        problem = format_problem(operator, attributes, arrays)
        raise AssertionError("\n  ".join([f"{op_type} is wrong on {problem}", *faults]))


def _on_host(array: Any) -> Array | None:
    if array is None:
        return None
    return native_array(np.asarray(array.get() if is_cupy(array) else array))


def _times(ratio: float | None) -> str:
    return f" ({ratio:.3g} times its bound)" if ratio and np.isfinite(ratio) else ""


def _passed(report: Report) -> Report:
    """Returns the report if it is ok, and otherwise raises an AssertionError that describes it."""
    __tracebackhide__ = True
    if report.ok:
        return report
    failed = [node for node in report.nodes if node.verdict == "fail"]
    if failed:
        title = f"{len(failed)} of {len(report.nodes)} node(s) failed"
    else:
        sound = all(output.ok for output in report.outputs)
        title = "no node could be checked" if sound else "an output is wrong"
    shown = failed or ([] if report.checked else list(report.nodes))
    lines = [f"{title} ({report.subject})", *map(_describe, shown[:_MOST_SHOWN])]
    if len(shown) > _MOST_SHOWN:
        lines.append(f"and {len(shown) - _MOST_SHOWN} more")
    wrong = [output for output in report.outputs if not output.ok]
    lines += (
        f"output {each.name!r} {each.detail}{_times(each.ratio)}" for each in wrong[:_MOST_SHOWN]
    )
    lines += (f"note: {note}" for note in report.notes)
    raise AssertionError("\n  ".join(map(printable, lines)))


def _describe(node: NodeResult) -> str:
    problem = f" [{node.problem}]" if node.problem else ""
    odd = {
        "reference": "; the reference is the odd one out",
        "ort": "; ORT's standard kernel is the odd one out",
    }.get(node.odd_one_out or "", "")
    return f"{node.op_type} node {node.name!r}{problem}: {node.detail}{_times(node.ratio)}{odd}"
