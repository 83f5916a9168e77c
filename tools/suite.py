"""Validates the built-in models, and joins their reports into one."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortgrad.graphs.builtin import BUILTIN_MODELS
from ortgrad.opset.errors import blame
from ortgrad.tools.report import NodeResult, OutputResult, Report
from ortgrad.tools.validate import validate

Runs = Mapping[tuple[str, str], Report]  # By model and precision.


def validate_suite(
    precisions: Sequence[str], progress: Callable[[float, float], None], **options: Any
) -> Runs:
    names = list(BUILTIN_MODELS)
    if options.get("backward"):  # The others hold gradient operators already.
        names = [name for name in names if not name.endswith("_gradients")]
    wanted = list(itertools.product(names, precisions))
    runs = {}
    for name, precision in wanted:
        with blame(f"{name} in {precision}"):
            runs[name, precision] = validate(BUILTIN_MODELS[name](), precision=precision, **options)
        progress(len(runs), len(wanted))
    return runs


def join(runs: Runs) -> Report:
    """Names start with the model and the precision, as in `unet/bf16/Conv_1`, to stay unique."""
    nodes: list[NodeResult] = []
    outputs: list[OutputResult] = []
    notes: list[str] = []
    for key, report in runs.items():
        prefix = "/".join(key)
        for node in report.nodes:
            span = tuple(f"{prefix}/{name}" for name in node.span)
            nodes.append(dataclasses.replace(node, name=f"{prefix}/{node.name}", span=span))
        outputs += (dataclasses.replace(out, name=f"{prefix}/{out.name}") for out in report.outputs)
        notes += (f"{prefix}: {note}" for note in report.notes)
    telling = runs[first_failed(runs) or next(iter(runs))]
    return Report(tuple(nodes), tuple(outputs), tuple(notes), telling.subject, telling.evidence)


def first_failed(runs: Runs) -> tuple[str, str] | None:
    """The first run that has a faulty node."""
    return next((key for key, run in runs.items() if run.first_failure is not None), None)
