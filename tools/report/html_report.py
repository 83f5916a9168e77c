"""Renders a report as one HTML page that needs no network and no script."""

from collections.abc import Mapping, Sequence

from ortgrad.tools.report import Report, wording
from ortgrad.tools.report.error_map import error_map
from ortgrad.tools.report.page import page, table
from ortgrad.tools.report.ratio_chart import ratio_chart
from ortgrad.tools.text import clip, count, markup

_NAME_WIDTH = 200
_MOST_ROWS = 300
_MOST_ITEMS = 50
_MOST_UNFOLDED = 6


def to_html(report: Report, title: str, commands: Mapping[str, str]) -> str:
    word = "PASS" if report.ok else "FAIL"
    facts = wording.failure_facts(report, _NAME_WIDTH) | {"judged": wording.tally(report)}
    entries = {label: markup(text) for label, text in facts.items()}
    entries |= {label: f"<code>{markup(text)}</code>" for label, text in commands.items()}
    sections = {
        "Error against bound, along the graph": ratio_chart(report.nodes),
        "Where the error lies": _picture(report),
        "Unchecked": _list(wording.unchecked_reasons(report)),
        "Notes": _list(report.notes),
        "Environment": _list([f"{name}: {value}" for name, value in report.environment.items()]),
        "The whole run": _outputs(report),
        "Nodes": _nodes(report),
    }
    headline = wording.headline(report, _NAME_WIDTH)
    return page(title, (word, word.lower()), headline, entries, sections)


def _picture(report: Report) -> str:
    node, evidence = wording.failed_node(report), report.evidence
    if node is None or evidence is None or evidence.ratios is None:
        return ""
    return error_map(node.worst.tensor if node.worst else node.name, evidence.ratios)


def _list(items: Sequence[str]) -> str:
    lines = [f"<li>{markup(item)}" for item in items[:_MOST_ITEMS]]
    if len(items) > _MOST_ITEMS:
        lines.append(f"<li>{len(items) - _MOST_ITEMS:,} more are in the JSON report.")
    listed = f"<ul>{''.join(lines)}</ul>" if lines else ""
    if len(items) <= _MOST_UNFOLDED:
        return listed
    return f"<details><summary>{count(len(items), 'line')}</summary>{listed}</details>"


def _outputs(report: Report) -> str:
    if not report.outputs:
        return ""
    rows = [
        _row(
            not output.ok,
            output.name,
            *map(wording.error_text, (output.error, output.allowance, output.ort_error)),
            wording.ratio_text(output.ratio),
            output.detail,
        )
        for output in sorted(report.outputs, key=lambda output: output.ok)[:_MOST_ROWS]
    ]
    heading = ("output", "error", "rounding explains", "ORT's kernels", "error/bound", "detail")
    opened = " open" if wording.failed_outputs(report) else ""
    summary = wording.whole_run(report).capitalize()
    method = "Errors are relative to a run in float64. Runs that round at random give the bound."
    body = f'<p class="quiet">{method}</p>{table("outputs", heading, rows)}'
    return f"<details{opened}><summary>{summary}</summary>{body}</details>"


def _nodes(report: Report) -> str:
    if not report.nodes:
        return ""
    numbered = list(enumerate(report.nodes, 1))
    # Failures come first and in graph order, because early ones explain later ones. The other nodes
    # follow by the size of their error.
    numbered.sort(key=lambda item: wording.severity(item[1]), reverse=True)
    numbered.sort(key=lambda item: item[0] if item[1].verdict == "fail" else len(report.nodes) + 1)
    rows = [
        _row(
            node.verdict == "fail",
            str(number),
            node.name,
            node.op_type,
            node.verdict,
            wording.ratio_text(node.ratio),
            wording.ratio_text(node.ort_ratio),
            (node.verdict != "pass" and node.detail) or node.problem or "",
        )
        for number, node in sorted(numbered[:_MOST_ROWS], key=lambda item: item[0])
    ]
    heading = ("#", "node", "operator", "verdict", "error/bound", "ORT's kernel", "detail")
    listed = table("nodes", heading, rows)
    if len(rows) == len(numbered):
        return listed
    kept = f"The worst {len(rows)} of {len(numbered):,}. The JSON report lists them all."
    return f'<p class="quiet">{kept}</p>{listed}'


def _row(failed: bool, *cells: str) -> str:
    opening = '<tr class="fail">' if failed else "<tr>"
    return opening + "".join(f"<td>{_cell(cell)}" for cell in cells) + "\n"


def _cell(text: str) -> str:
    """Escapes a table cell, and lets a problem string wrap between its fields."""
    return markup(clip(text, _NAME_WIDTH)).replace(":", ":<wbr>")
