"""What a report says, in the words that the terminal and the page share."""

import collections
import math
from collections.abc import Iterable

from ortgrad.tools.report import NodeResult, Report
from ortgrad.tools.words import clip, count, some

_ODD_ONE_OUT = {
    "subject": "{subject}; the reference and ORT's kernel agree",
    "reference": "the reference; {subject} and ORT's kernel agree",
    "ort": "ORT's kernel; {subject} and the reference agree",
}
_MOST_NAMES = 3


def failed_node(report: Report) -> NodeResult | None:
    return next((node for node in report.nodes if node.verdict == "fail"), None)


def headline(report: Report, name_width: int) -> str:
    """The sentence that follows PASS or FAIL."""
    if node := failed_node(report):
        return f"{clip(node.op_type, name_width)} node '{clip(node.name, name_width)}'"
    for output in report.outputs:
        if not output.ok:
            name = clip(output.name, name_width)
            return f"output '{name}' differs from float64 in shape, NaN or Inf"
    if not report.checked:
        return "no node could be checked"
    return f"{count(len(report.checked), 'node')} within bounds"


def tally(report: Report) -> str:
    verdicts = collections.Counter(node.verdict for node in report.nodes)
    counts = f"{verdicts['pass']:,} pass, {verdicts['fail']:,} fail"
    return f"{report.subject}: {counts}, {verdicts['unchecked']:,} unchecked"


def failure_facts(report: Report, name_width: int) -> dict[str, str]:
    """Labelled lines on the first faulty node. Empty if there is none."""
    node = failed_node(report)
    if node is None:
        return {}

    def names(listed: Iterable[str]) -> str:
        return some([f"'{clip(name, name_width)}'" for name in listed], _MOST_NAMES)

    facts = {"problem": node.problem or ""}
    # Most details only put the worst element into words.
    if not (node.worst and node.detail.startswith(f"{node.worst.tensor!r} is ")):
        facts["cause"] = node.detail
    if len(node.span) > 1:
        facts["span"] = f"{len(node.span)} nodes judged as one: {names(node.span)}"
    if node.runs_as and node.span:
        facts["runs as"] = ", ".join(node.runs_as)
    if node.odd_one_out:
        facts["odd one out"] = _ODD_ONE_OUT[node.odd_one_out].format(subject=report.subject)
    elif node.ort_ratio is not None and node.ort_ratio > 1:
        facts["odd one out"] = f"none; {report.subject}, the reference and ORT's kernel all differ"
    if node.ratio is not None:
        second = "" if node.ort_ratio is None else f" (ORT's kernel: {ratio_text(node.ort_ratio)})"
        facts["error/bound"] = ratio_text(node.ratio) + second
    if worst := node.worst:
        place = f"'{clip(worst.tensor, name_width)}' at {list(worst.index)}"
        facts["worst"] = f"{place} is {worst.got:.9g}, not {worst.expected:.9g} ± {worst.bound:.2g}"
    failed = [other.name for other in report.nodes if other.verdict == "fail"]
    facts["also failed"] = names(name for name in failed[1:] if name not in node.span)
    return {label: text for label, text in facts.items() if text}


def unchecked_reasons(report: Report) -> list[str]:
    """A line for each reason, the commonest first."""
    by_reason = collections.defaultdict(list)
    for node in report.nodes:
        if node.verdict == "unchecked":
            by_reason[node.detail or "no reason was given"].append(node.op_type)
    return [
        f"{count(len(types), 'node')}: {reason} ({some(sorted(set(types)), _MOST_NAMES)})"
        for reason, types in sorted(by_reason.items(), key=lambda item: -len(item[1]))
    ]


def severity(node: NodeResult) -> tuple[bool, bool, float]:
    """A key that orders nodes from harmless to faulty."""
    return node.verdict == "fail", node.verdict == "unchecked", largest([node.ratio]) or 0


def largest(values: Iterable[float | None]) -> float | None:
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
