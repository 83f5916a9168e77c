"""Validates the built-in models, and joins their reports into one."""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortgrad.kernels.devices import make_current
from ortgrad.opset.core.errors import OrtGradError, blame
from ortgrad.opset.core.machine import usable_cpus
from ortgrad.tools.models.builtin import BUILTIN_MODELS
from ortgrad.tools.models.kernel_tour import kernel_tour
from ortgrad.tools.report import NodeResult, OutputResult, Report
from ortgrad.tools.validate.api import validate

Runs = Mapping[tuple[str, str], Report]  # By model and precision.

_MOST_THREADS = 8


def validate_suite(
    precisions: Sequence[str],
    progress: Callable[[float, float], None],
    gpu: int | None,
    **options: Any,
) -> Runs:
    """Validates each built-in model in each precision.

    On a GPU the runs overlap, because a first run is mostly compilation, which threads can share.
    """
    models = dict(BUILTIN_MODELS)
    if options.get("backward"):  # The others hold gradient operators already.
        models = {name: build for name, build in models.items() if not name.endswith("_gradients")}
    elif gpu is not None:
        models[kernel_tour.__name__] = kernel_tour

    def run(name: str, precision: str) -> Report:
        with blame(f"{name} in {precision}"):
            try:
                return validate(models[name](), precision=precision, **options)
            except OrtGradError as error:
                if gpu is None:
                    raise
                return _crashed(error, gpu)

    threads = 1 if gpu is None else min(_MOST_THREADS, usable_cpus())
    pool = concurrent.futures.ThreadPoolExecutor(threads, initializer=make_current, initargs=(gpu,))
    try:
        runs = {(n, p): pool.submit(run, n, p) for n in models for p in precisions}
        for done, future in enumerate(concurrent.futures.as_completed(runs.values()), 1):
            future.result()
            progress(done, len(runs))
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: future.result() for key, future in runs.items()}


def _crashed(error: OrtGradError, gpu: int) -> Report:
    """Reports an error as a failed run.

    The model is ours, so a kernel that does not compile or launch is a finding, not bad input.
    """
    failure = NodeResult("run", "Session", "fail", detail=str(error))
    return Report((failure,), subject=f"ortgrad on cuda:{gpu}")


def join(runs: Runs) -> Report:
    """Joins the runs' reports into one.

    Names stay unique because they start with the model and the precision: `unet/bf16/Conv_1`.
    """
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
    """Returns the first run that has a faulty node, or else the first that fails at all."""
    with_a_node = (key for key, run in runs.items() if run.first_failure is not None)
    return next(with_a_node, None) or next((key for key, run in runs.items() if not run.ok), None)
