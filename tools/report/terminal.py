"""Shows a validation on one screen. Names from a model are always printed as plain text."""

import collections
import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.text import Text

from ortgrad.tools.report import NodeResult, Report, wording
from ortgrad.tools.text import clip, printable

SCREEN_ROWS = 23  # The shell's prompt takes the 24th.
PROGRESS_DELAY = 2.0  # Seconds.

_LABEL_WIDTH = 13
_NAME_WIDTH = 48
_MOST_NOTES = 3
_MOST_REASONS = 2
_FAILED, _PASSED = "bold red", "bold green"

# A table is its heading, and then its rows with the most interesting first.
Table = list[list[Text]]


def show(report: Report, table: Table, commands: Mapping[str, str], notes: Sequence[str]) -> None:
    """Prints a report so that it fits one screen.

    The verdict and its details always appear. Notes and the table get the rows that are left.
    """
    results, messages = _console(), _console(stderr=True)
    width = max(results.width, 80)
    lines = _verdict(report, commands, width)
    room = SCREEN_ROWS - _height(lines, width)
    remarks = [Text(clip(f"Note: {note}", 2 * width)) for note in notes]
    shown = min(len(remarks), _MOST_NOTES)
    while shown and _height(remarks[:shown], width) >= room:
        shown -= 1
    if shown < len(remarks):
        remarks[shown:] = [Text(f"Note: {len(remarks) - shown:,} more; see --json or --html.")]
    for remark in remarks:
        messages.print(remark)
    for line in _aligned(table, room - _height(remarks, width)) + lines:
        results.print(line)


def operator_table(report: Report) -> Table:
    by_type = collections.defaultdict(list)
    for node in sorted(report.checked, key=wording.severity, reverse=True):
        by_type[node.op_type].append(node)
    table = [_heading("operator", "nodes", "error/bound", "ORT's kernel")]
    for op_type, nodes in by_type.items():
        ort = wording.ratio_text(wording.largest(node.ort_ratio for node in nodes))
        table.append([Text(clip(op_type, 32)), Text(f"{len(nodes):,}"), _worst(nodes), Text(ort)])
    ort_ran = any(node.ort_ratio is not None for node in report.checked)
    return table if ort_ran else [row[:-1] for row in table]


def suite_table(reports: Mapping[tuple[str, str], Report]) -> Table:
    """Returns a table with a row for each model and a column for each precision."""
    rows: dict[str, list[Text]] = {}
    for (name, _), report in sorted(reports.items(), key=lambda item: item[1].ok):
        rows.setdefault(name, [Text(printable(name)), Text(str(len(report.nodes)))])
    for (name, _), report in reports.items():
        only_an_output = report.first_failure is None and wording.failed_outputs(report)
        rows[name].append(
            Text("FAIL output", _FAILED) if only_an_output else _worst(report.checked)
        )
    first, *others = dict.fromkeys(precision for _, precision in reports)
    return [_heading("model", "nodes", f"error/bound: {first}", *others), *rows.values()]


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, float], None]]:
    """Yield `advance(done, total)`. The bar appears once a run proves long, and leaves no trace."""
    console = _console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield lambda done, total: None
        return
    columns = "Validating", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None)
    timer = threading.Timer(PROGRESS_DELAY, bar.start)
    timer.start()
    try:
        yield lambda done, total: bar.update(task, completed=done, total=total)
    finally:
        timer.cancel()
        timer.join()
        bar.stop()


def _verdict(report: Report, commands: Mapping[str, str], width: int) -> list[Text]:
    room = width - _LABEL_WIDTH
    word = Text("PASS", _PASSED) if report.ok else Text("FAIL", _FAILED)
    lines = [Text.assemble(word, ": ", wording.headline(report, width))]
    for label, text in wording.failure_facts(report, _NAME_WIDTH).items():
        # A problem string is for pasting, so it stays whole.
        lines.append(_fact(label, text if label == "problem" else clip(text, room + width)))
    lines.append(_fact("judged", clip(wording.tally(report), room)))
    reasons = wording.unchecked_reasons(report)
    if len(reasons) > _MOST_REASONS + 1:
        reasons[_MOST_REASONS:] = [f"{len(reasons) - _MOST_REASONS:,} more reasons; see --json"]
    crowded = report.first_failure is not None
    for reason in reasons:
        text = printable(reason)
        limit = room if crowded and len(reasons) > 1 else room + width
        lines.append(_fact("unchecked", text if len(text) <= limit else f"{text[: limit - 3]}..."))
    if report.outputs and not crowded:
        lines.append(_fact("whole run", wording.whole_run(report)))
    if not crowded:
        shown = (label for label in ("gpu", "tensor cores") if label in report.environment)
        lines += (_fact(label, clip(report.environment[label], room)) for label in shown)
    return lines + [_fact(label, command) for label, command in commands.items()]


def _fact(label: str, text: str) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "dim"), printable(text))


def _heading(*titles: str) -> list[Text]:
    return [Text(title, "bold") for title in titles]


def _worst(nodes: Sequence[NodeResult]) -> Text:
    ratio = wording.ratio_text(wording.largest(node.ratio for node in nodes))
    failed = any(node.verdict == "fail" for node in nodes)
    return Text(f"FAIL {ratio}", _FAILED) if failed else Text(ratio)


def _aligned(table: Table, room: int) -> list[Text]:
    """Lays out as much of the table as fits in `room` rows, with a blank row below it."""
    kept = len(table) if len(table) < room else room - 2
    if kept < 2:
        return []
    widths = [max(cell.cell_len for cell in column) for column in zip(*table[:kept], strict=True)]
    lines = []
    for row in table[:kept]:
        gaps = [" " * (width - cell.cell_len) for cell, width in zip(row, widths, strict=True)]
        cells = (Text.assemble("  ", *pair) for pair in zip(gaps[1:], row[1:], strict=True))
        lines.append(Text.assemble(row[0], gaps[0], *cells))
    if kept < len(table):
        lines.append(Text(f"and {len(table) - kept:,} more", "dim"))
    return [*lines, Text()]


def _height(lines: Sequence[Text], width: int) -> int:
    return sum(math.ceil(line.cell_len / width) for line in lines)


def _console(*, stderr: bool = False) -> Console:
    # Soft wrapping puts no line break into a command that is to be pasted.
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
