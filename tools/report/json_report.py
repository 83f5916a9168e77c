"""Renders a report as strict JSON.

The fields are spelled out here, so that a change to `Report` cannot alter the format.
"""

import json
import math

import ortgrad
from ortgrad.tools.report import Element, NodeResult, OutputResult, Report

VERSION = 1


def to_json(report: Report, command: str) -> str:
    document = {
        "version": VERSION,
        "ortgrad": ortgrad.__version__,
        "command": command,
        "subject": report.subject,
        "environment": dict(report.environment),
        "ok": report.ok,
        "first_failure": report.first_failure,
        "nodes": [_node(node) for node in report.nodes],
        "outputs": [_output(output) for output in report.outputs],
        "notes": report.notes,
    }
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _node(node: NodeResult) -> dict[str, object]:
    return {
        "name": node.name,
        "op_type": node.op_type,
        "verdict": node.verdict,
        "ratio": json_number(node.ratio),
        "ort_ratio": json_number(node.ort_ratio),
        "detail": node.detail,
        "problem": node.problem,
        "span": node.span,
        "runs_as": node.runs_as,
        "odd_one_out": node.odd_one_out,
        "worst": node.worst and _element(node.worst),
    }


def _output(output: OutputResult) -> dict[str, object]:
    return {
        "name": output.name,
        "ok": output.ok,
        "error": json_number(output.error),
        "ort_error": json_number(output.ort_error),
        "ratio": json_number(output.ratio),
        "allowance": json_number(output.allowance),
        "detail": output.detail,
        "worst": output.worst and _element(output.worst),
    }


def _element(element: Element) -> dict[str, object]:
    return {
        "tensor": element.tensor,
        "index": [int(index) for index in element.index],
        "got": json_number(element.got),
        "expected": json_number(element.expected),
        "bound": json_number(element.bound),
    }


def json_number(value: float | None) -> float | str | None:
    """Returns NaN and infinity as strings, because JSON has no such numbers.

    These spellings convert back to floats in Python and JavaScript alike.
    """
    if value is None:
        return None
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return float(value)
