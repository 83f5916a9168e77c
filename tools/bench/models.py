"""Checks and times a whole model: its inference, or a training step with AdamW."""

import contextlib
import dataclasses
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, write_model
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.graphs.runtime.session import InferenceSession
from ortgrad.opset.core.errors import OrtGradError, require
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, PRECISIONS, Array
from ortgrad.opset.core.shapes import shape_of, show
from ortgrad.tools.bench.job import Job
from ortgrad.tools.bench.plain_graph import plain_graph
from ortgrad.tools.bench.profile import PROFILE, node_times
from ortgrad.tools.bench.results import Result, Side, torch_side
from ortgrad.tools.bench.settings import OPENVINO, OURS, PYTORCH, PYTORCH_TF32, STOCK, Settings
from ortgrad.tools.bench.timing import race
from ortgrad.tools.compare import relative_error
from ortgrad.tools.validate.feeds import DYNAMIC_SIZE, complete_feeds

_TF32_TOLERANCE = math.sqrt(np.finfo(np.float16).eps)  # TF32 has as many digits as fp16.


@dataclasses.dataclass(frozen=True)
class Workload:
    train: bool
    batch: int
    shapes: Mapping[str, Sequence[int]]


def bench_model(name: str, source: ModelSource, workload: Workload, settings: Settings) -> Result:
    model = load_model(source)
    feeds, _ = complete_feeds(model.graph, {}, _shapes(model.graph, workload), seed=0)
    work = "training step" if workload.train else "inference"
    work += "".join(f", {key} {show(array.shape)}" for key, array in feeds.items())

    standard = lower_model(load_model(source))
    expected = Runner(standard, session_options(None, settings.threads)).run(None, feeds)[0]
    options = {key: getattr(settings, key) for key in ("device", "threads", "precision", "math")}
    got = InferenceSession(source, **options).run(None, feeds)[0]
    result = Result(name, work, None, relative_error(got, expected), _tolerance(model, settings))
    if not result.ok:
        return result

    with tempfile.TemporaryDirectory(prefix="ortgrad-") as folder:
        job = Job(Path(folder))
        job.save(settings, feeds, _labels(expected) if workload.train else None)
        ours = convert_model(source, math=settings.math).model if settings.math else model
        write_model(ours, job.model)
        write_model(standard, job.standard)
        if PYTORCH in settings.peers:
            job.save_plain_graph(*plain_graph(model))
        draws = workload.train and any(node.op_type == "Dropout" for node in model.graph)
        del model, ours, standard
        return _timed(result, job, comparable=not draws)


def _shapes(graph: ir.Graph, workload: Workload) -> dict[str, Sequence[int]]:
    """Returns the input shapes: the user's own, and otherwise the workload's batch size."""
    batched: dict[str, Sequence[int]] = {}
    for value in graph.inputs:
        shape = shape_of(value)
        if shape and not isinstance(shape[0], int) and not value.is_initializer():
            rest = (size if isinstance(size, int) else DYNAMIC_SIZE for size in shape[1:])
            batched[value.name or ""] = [workload.batch, *rest]
    return batched | dict(workload.shapes)


def _tolerance(model: ir.Model, settings: Settings) -> float:
    """Returns the relative error allowed to a model: half the digits of its narrowest type.

    This is only a rough check. The derived bounds are those of `validate`.
    """
    types = {value.dtype for node in model.graph for value in node.outputs} & set(DATA_TYPES)
    types |= {PRECISIONS.get(settings.precision or "", FLOAT32)}
    epsilon = max(float(ml_dtypes.finfo(dtype.numpy()).eps) for dtype in types if dtype)
    return max(math.sqrt(epsilon), _TF32_TOLERANCE * (settings.math == "tf32"))


def _labels(scores: Array) -> Array:
    require(scores.ndim >= 2, "--train needs a first output with class scores on axis 1")
    shape = (scores.shape[0], *scores.shape[2:])
    return np.random.default_rng(0).integers(0, scores.shape[1], shape)


def _timed(result: Result, job: Job, *, comparable: bool) -> Result:
    """Times our side and each peer in a worker of its own, and then profiles our nodes.

    If the results are `comparable`, a peer whose result differs from ours is left out.
    """
    settings, notes = job.settings, []
    sides = [side for side in (STOCK, OPENVINO) if side in settings.peers and job.target() is None]
    peers = settings.torch_peers(convolves_float32=settings.precision in (None, "fp32"))
    sides += (torch_side(peer, channels_last) for peer in peers for channels_last in (False, True))
    with contextlib.ExitStack() as stack:
        workers = {OURS: stack.enter_context(_Worker.started(job, OURS))}
        ours = np.load(job.first_result(OURS))
        for side in sides:
            try:
                worker = stack.enter_context(_Worker.started(job, side))
            except OrtGradError as error:
                notes.append(f"{side} is left out: {error}")
                continue
            theirs, trains = np.load(job.first_result(side)), job.target() is not None
            tolerance = max(result.tolerance, _TF32_TOLERANCE * side.startswith(PYTORCH_TF32))
            counts, doubt = (
                judge_peer(theirs, ours, tolerance, trains) if comparable else (True, "")
            )
            if doubt:
                notes.append(f"{side} {doubt}")
            if counts:
                workers[side] = worker
        times = race({side: worker.turn for side, worker in workers.items()}, settings.seconds)
    found = {side: Side(times[side], worker.peak_bytes) for side, worker in workers.items()}
    with _Worker.started(job, PROFILE) as worker:
        worker.turn(0)
    return dataclasses.replace(
        result, ours=found.pop(OURS), peers=found, nodes=node_times(job), notes=tuple(notes)
    )


def judge_peer(theirs: Array, ours: Array, tolerance: float, trains: bool) -> tuple[bool, str]:
    """Returns whether a peer is timed, and any note on it. A trainer's results are its losses.

    Only the first loss can rule a peer out. Adam moves a weight by the whole rate however small its
    gradient is, so rounding has no such bound in later ones, and the fastest peer might be lost.
    """
    decisive = relative_error(theirs[:1], ours[:1]) if trains else relative_error(theirs, ours)
    if not decisive <= tolerance:
        return False, f"is left out: its result differs by {decisive:.1e}"
    if trains and not (later := relative_error(theirs, ours)) <= tolerance:
        return True, f"is timed, but its loss after an update differs by {later:.1e}"
    return True, ""


class _Worker:
    """Controls one worker process, which runs a side whenever it is given a turn."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.peak_bytes: int | None = None

    @classmethod
    @contextlib.contextmanager
    def started(cls, job: Job, side: str) -> Iterator["_Worker"]:
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(job.folder), side]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
            worker = cls(process)
            worker._answer()
            yield worker

    def turn(self, seconds: float) -> float:
        print(seconds, file=self._process.stdin)
        answer = self._answer()
        self.peak_bytes = answer["peak_bytes"]
        return float(answer["seconds"])

    def _answer(self) -> Any:
        line = next((line for line in self._process.stdout or () if line.startswith("{")), None)
        if line is None:
            raise OrtGradError(f"its process ended with status {self._process.wait()}")
        answer = json.loads(line)
        if "error" in answer:
            raise OrtGradError(answer["error"])
        return answer
