"""Puts a report into the words that the terminal and the HTML page share."""

import collections
import math
from collections.abc import Iterable

from ortgrad.tools.report import Element, NodeResult, OutputResult, Report
from ortgrad.tools.text import clip, count, mismatch, some

_ODD_ONE_OUT = {
    "subject": "{subject}; the reference and ORT's kernel agree",
    "reference": "the reference; {subject} and ORT's kernel agree",
    "ort": "ORT's kernel; {subject} and the reference agree",
}
_MOST_NAMES = 3


def failed_node(report: Report) -> NodeResult | None:
    return next((node for node in report.nodes if node.verdict == "fail"), None)


def failed_outputs(report: Report) -> list[OutputResult]:
    return [output for output in report.outputs if not output.ok]


def headline(report: Report, name_width: int) -> str:
    """Returns the sentence that follows PASS or FAIL."""
    if node := failed_node(report):
        return f"{clip(node.op_type, name_width)} node '{clip(node.name, name_width)}'"
    if failed := failed_outputs(report):
        name = clip(failed[0].name, name_width)
        how = "by more than rounding" if math.isfinite(failed[0].error) else "in shape, NaN or Inf"
        return f"output '{name}' differs from float64 {how}"
    if not report.checked:
        return "no node could be checked"
    passed, unchecked = len(report.checked), len(report.nodes) - len(report.checked)
    return f"{count(passed, 'node')} within bounds, {unchecked:,} unchecked"


def tally(report: Report) -> str:
    verdicts = collections.Counter(node.verdict for node in report.nodes)
    counts = f"{verdicts['pass']:,} pass, {verdicts['fail']:,} fail"
    return f"{report.subject}: {counts}, {verdicts['unchecked']:,} unchecked"


def failure_facts(report: Report, name_width: int) -> dict[str, str]:
    """Returns labelled lines on the first faulty node, or else on the first faulty output.

    The result is empty if there is neither.
    """
    node = failed_node(report)
    if node is None:
        return _output_facts(report, name_width)

    facts = {"problem": node.problem or ""}
    # The detail is left out where it only repeats the worst element, as most details do.
    if not (node.worst and node.detail.startswith(f"{node.worst.tensor!r} is ")):
        facts["cause"] = node.detail
    if len(node.span) > 1:
        facts["span"] = f"{len(node.span)} nodes judged as one: {_names(node.span, name_width)}"
    if node.runs_as and node.span:
        facts["runs as"] = ", ".join(node.runs_as)
    if node.odd_one_out:
        facts["odd one out"] = _ODD_ONE_OUT[node.odd_one_out].format(subject=report.subject)
    elif node.ort_ratio is not None and node.ort_ratio > 1:
        facts["odd one out"] = f"none; {report.subject}, the reference and ORT's kernel all differ"
    if node.ratio is not None:
        second = "" if node.ort_ratio is None else f" (ORT's kernel: {ratio_text(node.ort_ratio)})"
        facts["error/bound"] = ratio_text(node.ratio) + second
    facts["worst"] = _element_text(node.worst, name_width)
    failed = [other.name for other in report.nodes if other.verdict == "fail"]
    facts["also failed"] = _names((n for n in failed[1:] if n not in node.span), name_width)
    return {label: text for label, text in facts.items() if text}


def _output_facts(report: Report, name_width: int) -> dict[str, str]:
    if not (failed := failed_outputs(report)):
        return {}
    output = failed[0]
    facts = {"cause": f"it {output.detail}" if output.detail else ""}
    if math.isfinite(output.error):
        facts["error"] = f"{error_text(output.error)}, relative to a run in float64"
        if output.allowance is not None:
            facts["error"] += f"; rounding explains {error_text(output.allowance)}"
        if output.ort_error is not None:
            facts["error"] += f"; ORT's kernels: {error_text(output.ort_error)}"
        facts["error/bound"] = ratio_text(output.ratio)
    facts["worst"] = _element_text(output.worst, name_width)
    facts["also failed"] = _names((other.name for other in failed[1:]), name_width)
    return {label: text for label, text in facts.items() if text}


def _names(listed: Iterable[str], name_width: int) -> str:
    return some([f"'{clip(name, name_width)}'" for name in listed], _MOST_NAMES)


def _element_text(worst: Element | None, name_width: int) -> str:
    if worst is None:
        return ""
    place = f"'{clip(worst.tensor, name_width)}' at {list(worst.index)}"
    return f"{place} {mismatch(worst.got, worst.expected, worst.bound)}"


def whole_run(report: Report) -> str:
    """Sums up the verdicts on the outputs in one phrase.

    An output whose allowance would let zeros pass has proved nothing, and counts as not judged.
    """
    error = error_text(largest(output.error for output in report.outputs))
    text = f"relative error up to {error} in {count(len(report.outputs), 'output')}"
    if failed := failed_outputs(report):
        return f"{text}; {len(failed):,} failed"
    if vague := [o for o in report.outputs if o.ratio is None or (o.allowance or 0) >= 1]:
        return f"{text}; {len(vague):,} too sensitive to judge"
    return f"{text}, as rounding explains"


def unchecked_reasons(report: Report) -> list[str]:
    """Returns a line for each reason why nodes went unchecked, the commonest first."""
    by_reason = collections.defaultdict(list)
    for node in report.nodes:
        if node.verdict == "unchecked":
            by_reason[node.detail or "no reason was given"].append(node.op_type)
    return [
        f"{count(len(types), 'node')}: {reason} ({some(sorted(set(types)), _MOST_NAMES)})"
        for reason, types in sorted(by_reason.items(), key=lambda item: -len(item[1]))
    ]


def severity(node: NodeResult) -> tuple[bool, bool, float]:
    """Returns a sort key that orders nodes from harmless to faulty."""
    return node.verdict == "fail", node.verdict == "unchecked", largest([node.ratio]) or 0


def largest(values: Iterable[float | None]) -> float | None:
    """Returns the largest value that is not None. A NaN counts as infinite."""
    known = (math.inf if math.isnan(value) else value for value in values if value is not None)
    return max(known, default=None)


def ratio_text(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    if 0 < abs(ratio - 1) < 0.001:  # Rounding must not hide which side of the bound it is on.
        return "1.001" if ratio > 1 else "0.999"
    return format(ratio, ".3f" if ratio < 10 else ".1f" if ratio < 1e4 else ".1e")


def error_text(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"
