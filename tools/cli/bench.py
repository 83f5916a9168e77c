"""Defines `ortgrad bench`. Heavy imports wait until it runs, so that `--help` stays quick."""

import dataclasses
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ortgrad.opset.core.machine import usable_cpus
from ortgrad.tools.bench import standard, table
from ortgrad.tools.bench.results import JSON_VERSION, Result
from ortgrad.tools.bench.settings import OPENVINO, PEERS, PYTORCH, Settings
from ortgrad.tools.cli import flags
from ortgrad.tools.console import EXIT_CHECK_FAILED, say, tell

if TYPE_CHECKING:
    from ortgrad.tools.bench.models import Workload

RESNET = "resnet18"
_Task = Callable[[], Sequence[Result]]


@click.command(short_help="Check and time operators or a model, beside PyTorch and ORT.")
@click.argument("targets", metavar="[PROBLEM | NAME | MODEL]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="List the standard problems.")
@click.option(
    "--device",
    default="cpu",
    metavar="DEVICE",
    callback=flags.use_device,
    help="cpu (default), cuda or cuda:N.",
)
@flags.precision
@flags.math
@flags.threads
@click.option("--train", is_flag=True, help="Time a model's training step, not its inference.")
@click.option(
    "--batch", type=click.IntRange(min=1), default=16, metavar="N", help="A dynamic batch's size."
)
@flags.shapes
@click.option(
    "--peer",
    "peers",
    type=click.Choice((*PEERS, "none")),
    multiple=True,
    help="Whom to time as well. May be repeated. By default, all that are installed.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    metavar="S",
    help="How long each side runs. By default 0.3 for an operator and 4 for a model.",
)
@click.option("--json", "report", type=flags.PATH, metavar="FILE", help="Write the results.")
def bench(targets: tuple[str, ...], list_only: bool, report: Path | None, **given: Any) -> None:
    """Check each result, then time it beside PyTorch and stock ONNX Runtime.

    A model's inference is also timed on OpenVINO.

    Takes problem strings, names or patterns from --list, .onnx files, and resnet18. Without any,
    times the standard list. A ratio is the peer's time over ours, so above one is faster.
    """
    if list_only:
        for name, text in standard.standard_problems(given["precision"] or "fp32").items():
            say(f"{name:<24} {text}")
        return

    from ortgrad.graphs.files.models import model_files
    from ortgrad.graphs.files.writing import check_outputs, staged
    from ortgrad.tools.bench.machine import describe_machine
    from ortgrad.tools.bench.models import Workload

    settings = _settings(given)
    workload = Workload(given["train"], given["batch"], given["shapes"])
    models = [target for target in targets if _is_model(target)]
    names = [target for target in targets if target not in models] if targets else ["*"]
    if not models and (workload.train or workload.shapes):
        raise click.UsageError("--train and --shape need a MODEL")
    problem_tasks = list(_problem_tasks(names, settings))
    if given["seconds"] is None:
        settings = dataclasses.replace(settings, seconds=4)
    model_tasks = [_model_task(target, workload, settings) for target in models]
    if report is not None:
        read = (each for name in models if name != RESNET for each in model_files("MODEL", name))
        check_outputs([("--json", report)], read)

    machine = describe_machine(settings)
    say(", ".join(f"{key}: {value}" for key, value in machine.items()), "")
    results = _run_problems(problem_tasks)
    for task in model_tasks:
        results += _shown(task(), lambda result: [*table.model_lines(result), ""])
    ok = all(result.ok for result in results)
    if report is not None:
        fields = {"version": JSON_VERSION, "ok": ok, "machine": machine}
        fields["results"] = [result.as_json() for result in results]
        with staged(report) as draft:
            draft.write_text(json.dumps(fields, indent=1) + "\n")
    sys.exit(0 if ok else EXIT_CHECK_FAILED)


def _settings(given: dict[str, Any]) -> Settings:
    from ortgrad.kernels.devices import choose_gpu

    peers = [peer for peer in PEERS if peer in (given["peers"] or PEERS)]
    for peer, module, name in ((PYTORCH, "torch", "PyTorch"), (OPENVINO, "openvino", "OpenVINO")):
        if peer in peers and importlib.util.find_spec(module) is None:
            if given["peers"]:
                raise click.UsageError(f"--peer {peer} needs {name}, which is not installed")
            peers.remove(peer)
    return Settings(
        given["threads"] or usable_cpus(),
        0.3 if given["seconds"] is None else given["seconds"],
        choose_gpu(given["device"]),
        given["precision"],
        given["math"],
        tuple(peers),
    )


def _is_model(target: str) -> bool:
    return target == RESNET or target.endswith(".onnx") or os.path.isfile(target)  # noqa: PTH113


def _problem_tasks(names: Sequence[str], settings: Settings) -> Iterator[_Task]:
    from ortgrad.opset.problems.strings import parse_problem
    from ortgrad.tools.bench.problems import bench_problem

    for name, text in standard.select(names, settings.precision or "fp32").items():
        # Grid data is summed directly, to keep it exact, so it would not time the usual kernels.
        problem = parse_problem(text, default_data="normal")
        yield functools.partial(bench_problem, name, problem, settings, both_layouts=name != text)


def _model_task(target: str, workload: "Workload", settings: Settings) -> _Task:
    from ortgrad.graphs.files.models import read_model
    from ortgrad.tools.bench.models import bench_model
    from ortgrad.tools.models.resnet import resnet18

    if target != RESNET:
        read_model(target)  # A bad file is refused before anything is timed.
    return lambda: [
        bench_model(target, resnet18() if target == RESNET else target, workload, settings)
    ]


def _run_problems(tasks: Sequence[_Task]) -> list[Result]:
    if not tasks:
        return []
    say(table.problem_heading())
    results = [
        result
        for task in tasks
        for result in _shown(task(), lambda each: [*table.problem_rows(each)])
    ]
    say("", *table.mean_rows(results))
    return results


def _shown(results: Sequence[Result], lines: Callable[[Result], list[str]]) -> Sequence[Result]:
    """Prints the results and their notes, and returns the results."""
    for result in results:
        say(*lines(result))
    for note in dict.fromkeys(note for result in results for note in result.notes):
        tell(f"Note: {note}")
    return results
