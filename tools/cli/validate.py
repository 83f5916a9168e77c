"""Defines `ortgrad validate`. Heavy imports wait until it runs, so that `--help` stays quick."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ortgrad
from ortgrad.tools.cli import flags
from ortgrad.tools.console import EXIT_CHECK_FAILED
from ortgrad.tools.text import shell_line

if TYPE_CHECKING:
    from ortgrad.tools.report import Report


@dataclasses.dataclass(frozen=True)
class _Request:
    """Holds the flags that decide what is validated, and can spell them as a command again."""

    model: Path | None = None
    inputs: Path | None = None
    trace: Path | None = None
    shapes: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    seed: int = 0
    device: str | None = None
    provider: str | None = None
    precision: str | None = None
    math: str | None = None
    backward: bool = False

    @property
    def is_case(self) -> bool:
        return self.model is not None and os.path.isdir(self.model)  # noqa: PTH112 (never raises)

    @property
    def options(self) -> dict[str, Any]:
        device = "auto" if self.device is None else self.device
        shared = {"device": device, "provider": self.provider, "math": self.math, "seed": self.seed}
        return shared if self.is_case else shared | {"backward": self.backward}

    @property
    def command(self) -> str:
        words = ["ortgrad", "validate"]
        if self.model is not None:
            words.append(f"./{self.model}" if str(self.model).startswith("-") else str(self.model))
        for name, sizes in self.shapes.items():
            words += "--shape", f"{name}={','.join(map(str, sizes))}"
        for flag in ("inputs", "trace", "seed", "device", "provider", "precision", "math"):
            if value := getattr(self, flag):
                words += f"--{flag}", str(value)
        return shell_line([*words, "--backward"] if self.backward else words)


@click.command(short_help="Find the node that computes a wrong result.")
@click.argument("model", type=flags.PATH, required=False, metavar="[MODEL | CASE_DIR]")
@click.option("--inputs", type=flags.PATH, metavar="FILE", help="The inputs: .npz, .npy or .pb.")
@flags.shapes
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="The seed of random inputs."
)
@click.option(
    "--device",
    metavar="DEVICE",
    callback=flags.use_device,
    help="auto (default), cpu, cuda or cuda:N.",
)
@click.option("--provider", metavar="NAME", help="Judge this ORT provider instead of ortgrad.")
@flags.precision
@flags.math
@click.option("--backward", is_flag=True, help="Judge the model together with its gradients.")
@click.option(
    "--trace",
    type=flags.PATH,
    metavar="FILE.npz",
    help="Judge these tensors, keyed by value name, instead of running the model.",
)
@click.option("--json", type=flags.PATH, metavar="FILE", help="Write the report as JSON.")
@click.option("--html", type=flags.PATH, metavar="FILE", help="Write the report as a web page.")
@click.option(
    "--repro", type=flags.PATH, metavar="DIR", help="Save the first faulty node as a test case."
)
def validate(json: Path | None, html: Path | None, repro: Path | None, **given: Any) -> None:
    """Replay each node in float64 on the inputs it received, and name the first that is wrong.

    Takes a MODEL, or a CASE_DIR in the layout of ONNX's backend tests. With neither, checks the
    built-in models in every precision.
    """
    request = _Request(**given)
    _check_flags(request)
    _check_outputs(request, json, html, repro)

    from ortgrad.graphs.files.writing import write_text
    from ortgrad.kernels.devices import choose_gpu
    from ortgrad.tools.cases.repro import write_repro
    from ortgrad.tools.report import html_report, json_report, terminal
    from ortgrad.tools.report.environment import describe_environment
    from ortgrad.tools.validate import suite

    gpu = None if request.provider or request.trace else choose_gpu(request.options["device"])
    with terminal.progress_bar() as progress:
        if request.model is None:
            precisions = [request.precision] if request.precision else flags.PRECISIONS
            runs = suite.validate_suite(precisions, progress, gpu, **request.options)
            report, table = suite.join(runs), terminal.suite_table(runs)
            failed = suite.first_failed(runs)
            narrowed = dataclasses.replace(request, precision=failed[1]) if failed else request
        else:
            report = _judge(request.model, request, progress)
            table, narrowed = terminal.operator_table(report), request

    report = dataclasses.replace(report, environment=describe_environment(gpu))
    commands = {} if report.ok else {"reproduce": narrowed.command}
    notes = list(report.notes) if request.model else []
    try:
        if repro is not None and report.evidence is not None:
            write_repro(repro, report.evidence)
            commands["reproduce"] = _repro_request(repro, report, narrowed).command
        elif repro is not None:
            reason = "no node failed" if report.first_failure is None else "it cannot be isolated"
            notes.insert(0, f"--repro has nothing to write: {reason}")
    finally:  # The verdict is shown even if the disk is too full for the reproducer.
        terminal.show(report, table, commands, notes)
    if json is not None:
        write_text(json, json_report.to_json(report, request.command))
    if html is not None:
        title = str(request.model or "Built-in models")
        write_text(
            html, html_report.to_html(report, title, commands or {"command": request.command})
        )
    sys.exit(0 if report.ok else EXIT_CHECK_FAILED)


def _check_flags(request: _Request) -> None:
    backends = {"--device": request.device, "--provider": request.provider}
    chosen = [flag for flag, value in backends.items() if value is not None]
    chosen += ["--trace"] if request.trace else []
    if len(chosen) > 1:
        raise click.UsageError(f"{' and '.join(chosen)} each say what to judge; give only one")
    data = {"--inputs": request.inputs, "--shape": request.shapes, "--trace": request.trace}
    for flag in (flag for flag, value in data.items() if value):
        if request.model is None:
            raise click.UsageError(f"{flag} needs a MODEL")
        if request.is_case and flag != "--trace":
            raise click.UsageError(f"{flag} needs a MODEL file; a CASE_DIR has its own inputs")
    if request.backward and request.is_case:
        raise click.UsageError("--backward needs a MODEL file; a CASE_DIR has its own outputs")
    if request.trace and request.shapes:
        raise click.UsageError("--shape is for random inputs, and --trace holds the real ones")


def _check_outputs(
    request: _Request, json: Path | None, html: Path | None, repro: Path | None
) -> None:
    """Refuses, before the long run, an output that is unwritable or would destroy an input."""
    from ortgrad.graphs.files.models import model_files
    from ortgrad.graphs.files.writing import check_distinct, check_outputs, real_path, writing
    from ortgrad.tools.cases.files import case_files, case_inputs
    from ortgrad.tools.cases.repro import TRACE_FILE, check_repro

    if not (json or html or repro):
        return
    read = [("--inputs", request.inputs), ("--trace", request.trace)]
    if request.model is not None:
        read += (case_inputs if request.is_case else model_files)("MODEL", request.model)
    reports = [("--json", json), ("--html", html)]
    if repro is not None:
        case = case_files("--repro", repro, filter(None, (json, html)))
        check_distinct([*reports, *case, ("--repro", repro / TRACE_FILE)], read)
        with writing(repro):
            check_repro(repro)
            target = real_path(repro)
            home = next(each for each in (target, *target.parents) if each.exists())
            tempfile.TemporaryFile(dir=home).close()
    check_outputs(reports, read)


def _judge(model: Path, request: _Request, progress: Callable[[int, int], None]) -> "Report":
    from ortgrad.graphs.files.models import read_model
    from ortgrad.tools.array_files import read_arrays
    from ortgrad.tools.cases.check import validate_case
    from ortgrad.tools.validate.feeds import required_inputs

    options = {**request.options, "precision": request.precision, "progress": progress}
    options["trace"] = None if request.trace is None else read_arrays(request.trace)
    if request.is_case:
        return validate_case(model, **options)
    feeds = None
    if request.inputs is not None:
        feeds = read_arrays(request.inputs, required_inputs(read_model(model).graph))
    return ortgrad.validate(model, feeds, shapes=request.shapes, **options)


def _repro_request(folder: Path, report: "Report", request: _Request) -> _Request:
    """Returns the request that fails again on what was saved in `folder`."""
    from ortgrad.tools.cases.files import MODEL_FILE
    from ortgrad.tools.cases.repro import TRACE_FILE
    from ortgrad.tools.report.wording import failed_node
    from ortgrad.tools.validate.gradient_check.evidence import RuleEvidence

    again = _Request(folder, precision=request.precision, math=request.math)
    if isinstance(report.evidence, RuleEvidence):
        model, inputs = folder / MODEL_FILE, folder / TRACE_FILE
        return dataclasses.replace(again, model=model, inputs=inputs, backward=True)
    if (node := failed_node(report)) and node.odd_one_out == "ort":
        # The trace itself is correct here, so only a new run repeats the failure in ORT's kernel.
        return dataclasses.replace(again, device=request.device)
    return dataclasses.replace(again, model=folder / MODEL_FILE, trace=folder / TRACE_FILE)
