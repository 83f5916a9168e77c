"""Validates a backend-test folder: its model on the stored inputs, and its stored outputs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ortgrad.graphs.runtime.session import InferenceSession
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.cases.files import MODEL_FILE, DataSet, read_case
from ortgrad.tools.cases.stored_outputs import Results, judge_stored
from ortgrad.tools.report import Report
from ortgrad.tools.report.wording import severity
from ortgrad.tools.validate.api import validate
from ortgrad.tools.validate.feeds import complete_feeds

_TOO_NEW = "ONNX Runtime only *guarantees* support for models stamped with"


def validate_case(folder: str | os.PathLike[str], **options: Any) -> Report:
    """Validates each data set of a case, and gives each node its worst verdict among them.

    `options` are those of `validate`.
    """
    folder = Path(folder)
    for name in ("feeds", "shapes"):
        require(not options.pop(name, None), f"a test case has its own inputs, and takes no {name}")
    model, data_sets = read_case(folder)
    one_run = options.get("trace") is None or len(data_sets) == 1
    require(one_run, f"{folder}: a trace is one run, but the case has {len(data_sets)} data sets")
    reports = []
    for data in data_sets:
        with blame(str(folder / data.name)):
            feeds, _ = complete_feeds(model.graph, data.inputs, {}, 0)
        data = dataclasses.replace(data, inputs=feeds)
        run, results = _run(folder / MODEL_FILE, data, options)
        if len(data_sets) > 1:
            run = _labelled(run, data.name)
        reports.append(judge_stored(run, folder, data, results))
    return _merged(reports)


def _run(path: Path, data: DataSet, options: Mapping[str, Any]) -> tuple[Report, Results | None]:
    """Validates the model on one data set.

    Also returns a function that gives the run's outputs, if they can be compared with the stored
    ones.
    """

    def results() -> dict[str, Array]:
        session = InferenceSession(path, device=options.get("device", "auto"))
        return dict(zip(data.outputs, session.run(list(data.outputs), data.inputs), strict=True))

    as_stored = all(options.get(name) is None for name in ("trace", "provider", "precision"))
    try:
        return validate(path, data.inputs, **options), results if as_stored else None
    except InputError as refusal:
        # Some of ONNX's cases are newer than ORT. Their stored outputs can still be judged.
        if not as_stored or _TOO_NEW not in str(refusal):
            raise
    report = validate(path, trace=data.inputs | data.outputs)
    notes = (*report.notes, "the model did not run: its opset is newer than this ONNX Runtime")
    report = dataclasses.replace(report, notes=notes, subject="the stored outputs")
    return report, lambda: data.outputs


def _labelled(report: Report, label: str) -> Report:
    """Puts the data set's name in front of each failure's detail."""
    nodes = tuple(
        dataclasses.replace(node, detail=f"{label}: {node.detail}")
        if node.verdict == "fail"
        else node
        for node in report.nodes
    )
    return dataclasses.replace(report, nodes=nodes)


def _merged(reports: Sequence[Report]) -> Report:
    """Joins the data sets' reports, keeping the worst result for each node."""
    by_node = zip(*(report.nodes for report in reports), strict=True)
    nodes = tuple(max(results, key=severity) for results in by_node)
    failure = next((node for node in nodes if node.verdict == "fail"), None)
    # The evidence must be that of the failure that the report leads with.
    leads = (each for each in reports if any(node is failure for node in each.nodes))
    chosen = next(leads, None) or min(reports, key=lambda report: report.ok)
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    return dataclasses.replace(chosen, nodes=nodes, notes=tuple(notes))
