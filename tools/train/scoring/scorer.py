"""Runs a model over a set of examples, and scores its outputs."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ortgrad.graphs.files.models import read_model, to_proto
from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.runtime.session import InferenceSession
from ortgrad.graphs.training.build.custom_loss import describe_tensor
from ortgrad.graphs.training.parallel.group import ALONE, Group
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.data.feeding import Feeder
from ortgrad.tools.data.source import Reporter
from ortgrad.tools.train.model import built_in_batch
from ortgrad.tools.train.scoring.metrics import metrics_for
from ortgrad.tools.train.scoring.readout import Readout
from ortgrad.tools.train.scoring.scores import Scores

Arrays = Mapping[str, Array]


class OnnxLoss:
    """Evaluates a loss that is an ONNX model with one target, wired as a trainer wires it."""

    def __init__(self, source: bytes, default_output: str, threads: int | None) -> None:
        model = read_model(source)
        self._inputs = [describe_tensor(value) for value in fed_inputs(model.graph)]
        self._session = InferenceSession(to_proto(model), device="cpu", threads=threads)
        self._default_output = default_output
        self.batch_size = built_in_batch(self._inputs)

    def __call__(self, outputs: Arrays, targets: Array) -> float:
        if not any(info.name in outputs for info in self._inputs):
            outputs = {self._inputs[0].name: outputs[self._default_output]}
        feeds = {i.name: outputs.get(i.name, targets).astype(i.dtype) for i in self._inputs}
        return float(np.mean(self._session.run(None, feeds)[0]))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Scores the model that `run` evaluates, which maps its inputs to its outputs by name.

    It runs on `gpu`, and returns its outputs on the host. With a `loss`, that gives the figure
    "loss". It is the only figure if there is no `readout`. Each process of the `group` runs a share
    of the examples, and all get the scores of the whole.
    """

    run: Callable[[Arrays], Arrays]
    inputs: Sequence[TensorInfo]
    gpu: int | None
    readout: Readout | None
    batch_size: int
    reporter: Reporter
    loss: OnnxLoss | None = None
    group: Group = ALONE

    def score(
        self, examples: Examples, title: str, between: Callable[[], None] = lambda: None
    ) -> Scores | None:
        """Returns None if no target counts. `between` runs before each batch, and may raise."""
        fixed = built_in_batch(self.inputs) or (self.loss and self.loss.batch_size)
        size, total_loss = fixed or self.batch_size, 0.0
        own = np.arange(len(examples))[self.group.share(len(examples), fixed or 1)]
        metrics = None if self.readout is None else metrics_for(self.readout)
        parts = [own[start : start + size] for start in range(0, len(own), size)]
        orders = ((np.resize(chosen, fixed or len(chosen)), None) for chosen in parts)
        with (
            self.reporter.task(title, len(parts)) as advance,
            Feeder(examples, self.inputs, self.gpu).batches(orders) as batches,
        ):
            for (feeds, targets), real in zip(batches, map(len, parts), strict=True):
                between()
                outputs = self.run(feeds)
                if self.readout and metrics:
                    metrics.add(outputs[self.readout.meaning.name][:real], targets[:real])
                if self.loss:
                    total_loss += real * self.loss(outputs, targets)
                advance("")
        shares = self.group.meet("validating", (total_loss, metrics and metrics.totals()))
        scores = None
        if self.readout is not None:
            whole = metrics_for(self.readout)
            for _, totals in shares:
                whole.merge(totals)
            scores = whole.scores()
        if self.loss is None or not len(examples):
            return scores
        mean = sum(loss for loss, _ in shares) / len(examples)
        if scores is None:
            return Scores(
                "values", False, len(examples), int(not np.isfinite(mean)), {"loss": mean}
            )
        return dataclasses.replace(scores, figures={**scores.figures, "loss": mean})
