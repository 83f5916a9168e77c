"""The trainer that users hold."""

import contextlib
import dataclasses
import json
import os
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any

from ortgrad.graphs.files.models import ModelSource, write_model
from ortgrad.graphs.files.writing import Role, check_outputs, real_path
from ortgrad.graphs.runtime.fallbacks import CpuFallback
from ortgrad.graphs.runtime.fixed_options import FixedOptions
from ortgrad.graphs.training.build.export import standard_model, switch_to_inference, widen
from ortgrad.graphs.training.build.model_import import import_model, read_loss
from ortgrad.graphs.training.build.portable import portable_step
from ortgrad.graphs.training.build.step import step_graph
from ortgrad.graphs.training.build.weightless_model import WeightlessModel
from ortgrad.graphs.training.optimizers import OPTIMIZERS, AdamW, Optimizer, checked_number
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.run.checkpoint import open_checkpoint, write_checkpoint
from ortgrad.graphs.training.run.engine import Engine
from ortgrad.graphs.training.run.feeds import checked_feeds
from ortgrad.graphs.training.run.progress import Progress
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.graphs.training.settings import (
    Settings,
    checked_ignore_index,
    checked_seed,
    matching,
)
from ortgrad.opset.core.errors import InputError, TrainingWarning, require
from ortgrad.opset.core.numerics import Array

FilePath = str | os.PathLike[str]


class Trainer(FixedOptions):
    """Fine-tunes a model. Each step is one run of ONNX Runtime, on buffers that stay on `device`.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "l1", or an ONNX model. It receives
    `output`, by default the first. Cross-entropy leaves out labels equal to `ignore_index`.
    `batch_norm` is "batch", "frozen" or "file". `precision` is the activations' type; weights are
    float32 in any case. `math` is as for a session, and covers the gradients too.
    `seed` decides dropout masks and a new head's weights.
    `freeze` holds shell patterns for the names of weights that must not change. `classes` replaces
    the last layer by a new one of that width. `clip_norm` limits the whole gradient's L2 norm.

    `metadata` is the caller's own: any JSON value put there is saved and loaded with a checkpoint.
    Of the options, only `lr` can change. No method overwrites a file that the trainer was made
    from, except that `save` may replace the checkpoint that `load` read.
    """

    # A mistaken name for `lr` would be ignored just as silently.
    _OTHER_OPTIONS = frozenset(
        field.name for kind in OPTIMIZERS.values() for field in dataclasses.fields(kind)
    ) | {"learning_rate"}

    metadata: Any
    _model_files: list[Role]
    _loaded_from: Path | None
    _engine: Engine
    _lock: contextlib.AbstractContextManager[bool]

    def __init__(
        self,
        model: ModelSource,
        *,
        loss: ModelSource = "cross_entropy",
        optimizer: Optimizer = AdamW(),  # noqa: B008
        batch_norm: str = "batch",
        precision: str | None = None,
        math: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        seed: int = 0,
        freeze: str | Iterable[str] = (),
        classes: int | Sequence[str] | None = None,
        clip_norm: float | None = None,
        ignore_index: int = -100,
        output: str | None = None,
    ) -> None:
        placement = Placement.choose(device, threads)
        seed, ignored = checked_seed(seed), checked_ignore_index(ignore_index)
        loss, loss_files = read_loss(loss)
        taken = import_model(
            model, output, classes, seed, loss=loss if isinstance(loss, str) else None
        )
        matched = matching(freeze, taken.weightless.weight_names)
        frozen = [name for name in matched if name not in taken.new_head]
        settings = Settings(
            loss,
            taken.output,
            optimizer,
            batch_norm,
            precision,
            seed,
            frozen,
            clip_norm,
            ignored,
            math,
        )
        self._adopt(Engine(taken.weightless, settings, taken.weight, placement), optimizer.lr, {})
        self._model_files, self._loaded_from = [*taken.files, *loss_files], None

    @classmethod
    def load(cls, path: FilePath, *, device: str = "auto", threads: int | None = None) -> "Trainer":
        """Resume from a file that `save` wrote."""
        placement = Placement.choose(device, threads)
        with open_checkpoint(_path(path)) as file:
            fields = file.fields
            weightless = WeightlessModel(
                file.graphs["model"], fields["parameters"], fields["statistics"]
            )
            settings = Settings.from_json(fields["settings"], file.graphs.get("loss"))
            progress = Progress.from_json(fields["progress"])
            engine = Engine(weightless, settings, file.array, placement, progress)
            trainer = cls.__new__(cls)
            trainer._adopt(engine, fields["lr"], fields["metadata"])
        trainer._model_files, trainer._loaded_from = [], real_path(Path(path))
        return trainer

    def step(self, feeds: Any, target: Any = None) -> float:
        """Train on one batch, and return the loss before the update.

        `feeds` maps input names to arrays, or is the array if there is one input. If the loss or a
        gradient is not finite, nothing changes: `skipped` is set and a TrainingWarning is issued.
        """
        feeds = checked_feeds(feeds, self.inputs)
        targets = self._engine.signature.contract.checked(target)
        require(
            all(each.size for each in (*feeds.values(), *targets.values())), "the batch is empty"
        )
        with self._lock:
            loss = self._engine.step(feeds, targets, self._lr)
            if self.skipped:
                message = f"step {self.steps + 1} was skipped: {self._why_skipped(loss, targets)}"
                warnings.warn(message, TrainingWarning, stacklevel=2)
        return loss

    def evaluate(self, feeds: Any) -> list[Array]:
        """The model's outputs, with running statistics and no dropout."""
        feeds = checked_feeds(feeds, self.inputs)
        with self._lock:
            return self._engine.evaluate(feeds)

    def predict(self, feeds: Any) -> Array:
        """The loss's output in the target's form: labels, booleans, or else the output itself."""
        index = [info.name for info in self.outputs].index(self._engine.settings.output)
        return self._engine.signature.contract.decide(self.evaluate(feeds)[index])

    def check_target(self, target: Any) -> None:
        """Raise what `step` would for this target's values, type and fixed sizes."""
        self._engine.signature.contract.checked(target)

    def export(self, path: FilePath, *, float32: bool = False) -> None:
        """Write the trained model for inference, as standard ONNX in the file's own types.

        With `float32`, every bf16 and fp16 type becomes float32, and the weights are not rounded.
        """
        engine, path = self._engine, self._output("the export", path, self._loaded_from)
        with self._lock:
            model = engine.weightless.model(engine.read)
            switch_to_inference(model)
            if float32:
                widen(model, engine.weightless.weight_names, engine.read)
            write_model(standard_model(model), path)

    def export_training_graph(self, path: FilePath) -> None:
        """Write one step as a model for stock ORT with the library loaded, with today's state."""
        engine, path = self._engine, self._output("the training graph", path, self._loaded_from)
        with self._lock:
            step, signature = step_graph(engine.weightless, engine.read, engine.settings)
            model = portable_step(step, engine.buffers, signature.state, engine.read)
            write_model(model, path)

    def save(self, path: FilePath) -> None:
        """Write a checkpoint. An older file is replaced only by a complete one."""
        path = self._output("the checkpoint", path, None)
        try:
            json.dumps(self.metadata)
        except (TypeError, ValueError) as error:
            raise InputError(f"metadata must be JSON: {error}") from error
        weightless, settings = self._engine.weightless, self._engine.settings
        graphs = {"model": weightless.graph}
        if isinstance(settings.loss, bytes):
            graphs["loss"] = settings.loss
        with self._lock:
            fields = {
                "settings": settings.to_json(),
                "parameters": weightless.parameters,
                "statistics": weightless.statistics,
                "progress": dataclasses.asdict(self._engine.progress) | {"side": 0},
                "lr": self.lr,
                "metadata": self.metadata,
            }
            write_checkpoint(path, fields, graphs, self._engine.buffers)

    def weights(self) -> dict[str, Array]:
        """Float32 copies of all parameters and running statistics."""
        engine = self._engine
        with self._lock:
            return {name: engine.read(name).copy() for name in engine.weightless.weight_names}

    @property
    def lr(self) -> float:
        """The learning rate of the next step. It starts as the optimizer's, and can be set."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = checked_number("lr", value)

    @property
    def steps(self) -> int:
        """The number of steps that have changed the weights."""
        return self._engine.progress.steps

    @property
    def skipped(self) -> bool:
        """Whether the last step changed nothing, because something in it was not finite."""
        return self._engine.progress.skipped

    @property
    def gradient_norm(self) -> float | None:
        """The L2 norm of the last step's gradient before clipping, unless that was skipped."""
        return self._engine.progress.gradient_norm

    @property
    def loss_scale(self) -> float | None:
        """None unless some of the model is fp16."""
        return self._engine.progress.loss_scale

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the parameters that a step changes."""
        return self._engine.signature.trained

    @property
    def cpu_fallbacks(self) -> tuple[CpuFallback, ...]:
        """On a GPU, the `name` and `op_type` of each node of a step that runs on the CPU."""
        return self._engine.cpu_fallbacks

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The `name`, NumPy `dtype` and `shape` of each of the model's inputs."""
        return self._engine.signature.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._engine.signature.outputs

    @property
    def targets(self) -> tuple[TensorInfo, ...]:
        return self._engine.signature.contract.targets

    def _adopt(self, engine: Engine, lr: float, metadata: Any) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self.lr, self.metadata = lr, metadata

    def _output(self, role: str, path: FilePath, checkpoint: Path | None) -> Path:
        inputs = [*self._model_files, ("the checkpoint that was loaded", checkpoint)]
        present = [each for each in inputs if each[1] and os.path.exists(each[1])]  # noqa: PTH110
        check_outputs([(role, _path(path))], present)
        return Path(path)

    def _why_skipped(self, loss: float, targets: Mapping[str, Array]) -> str:
        if self._engine.signature.contract.ignores_all(targets):
            return "all its labels are ignored"
        if not isfinite(loss):
            return "the loss is not finite"
        scale = "" if self.loss_scale is None else f"; the loss scale is now {self.loss_scale:g}"
        return f"a gradient or a running statistic is not finite{scale}"


def _path(path: FilePath) -> Path:
    require(isinstance(path, str | os.PathLike), f"a path is needed, not {type(path).__name__}")
    require("\0" not in str(path), f"{path!r} is no file name")
    return Path(path)
