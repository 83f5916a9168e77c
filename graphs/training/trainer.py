"""The trainer that users hold."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isfinite
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from ortgrad.graphs.files.models import ModelSource, write_model
from ortgrad.graphs.files.writing import Role, check_outputs, real_path
from ortgrad.graphs.runtime.dlpack import on_host
from ortgrad.graphs.runtime.fallbacks import CpuFallback
from ortgrad.graphs.runtime.fixed_options import FixedOptions
from ortgrad.graphs.training.build.export import exported_model
from ortgrad.graphs.training.build.model_import import import_model, read_loss
from ortgrad.graphs.training.build.portable import portable_step
from ortgrad.graphs.training.coverage import coverage
from ortgrad.graphs.training.head.class_names import Classes
from ortgrad.graphs.training.head.meaning import OutputMeaning, describe_output
from ortgrad.graphs.training.optimizers import OPTIMIZERS, AdamW, Optimizer, checked_number
from ortgrad.graphs.training.parallel.files import everywhere
from ortgrad.graphs.training.parallel.group import group_of
from ortgrad.graphs.training.plan import plan
from ortgrad.graphs.training.rates import FittedScales
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.run.checkpoint import open_checkpoint
from ortgrad.graphs.training.run.engine import Engine
from ortgrad.graphs.training.run.feeds import checked_feeds, count_examples
from ortgrad.graphs.training.run.replicas import Outcome
from ortgrad.graphs.training.run.saving import Belongings, resume, save
from ortgrad.graphs.training.run.state import LIVE
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.graphs.training.settings import (
    MOST_MOMENTUM,
    PythonLoss,
    Settings,
    checked_ignore_index,
    checked_seed,
    matching,
    scales_by_name,
)
from ortgrad.opset.core.errors import TrainingWarning, require
from ortgrad.opset.core.numerics import Array

FilePath = str | os.PathLike[str]


class Trainer(FixedOptions):
    """Fine-tunes a model. Each step is one run of ONNX Runtime, on buffers that stay on `device`.

    `loss` is "cross_entropy", "binary_cross_entropy", "dice", "dice_cross_entropy", "mse", "l1", an
    ONNX model, or a function `loss(outputs, target) -> (value, gradients)`. A built-in one receives
    `output`, leaves out labels equal to `ignore_index`, and may take `label_smoothing` and
    `class_weights`. `batch_norm` is "batch", "frozen" or "file"; the first also puts back the norms
    that an exporter folded away. `precision` is the activations' type; weights are float32 in any
    case. `math` is as for a session. `seed` decides dropout masks and a new head's weights.

    `freeze`, `no_decay` and the keys of `lr_scales` are shell patterns for the names of weights.
    `lr_scales="auto"` fits AdamW's usual rate to the layers of a trained model.
    `classes` gives the model a new head of that width. `clip_norm` limits the whole gradient's L2
    norm. `accumulate` calls of `step` make one update. With an `ema` decay, `evaluate` and `export`
    use a moving average of the weights.

    With an mpi4py communicator as `comm`, its processes train together and hold the same state.
    Each must call `step`, `calibrate`, `update_statistics` and `set_weights` when the others do,
    and an error in one is raised in all. Any process may call the other methods by itself.

    `metadata` is the caller's own: any JSON value put there is saved and loaded with a checkpoint,
    and so are the bytes in `attachments`.
    Of the options, only `lr` can change. No method overwrites a file that the trainer was made
    from, except that `save` may replace the checkpoint that `load` read.
    """

    # A mistaken name for `lr` would be ignored just as silently.
    _OTHER_OPTIONS = frozenset(
        field.name for kind in OPTIMIZERS.values() for field in dataclasses.fields(kind)
    ) | {"learning_rate"}

    metadata: Any
    attachments: dict[str, bytes]
    _model_files: list[Role]
    _loaded_from: Path | None
    _engine: Engine
    _lock: contextlib.AbstractContextManager[bool]

    def __init__(
        self,
        model: ModelSource,
        *,
        loss: ModelSource | PythonLoss = "cross_entropy",
        optimizer: Optimizer = AdamW(),  # noqa: B008
        batch_norm: str = "batch",
        precision: str | None = None,
        math: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        seed: int = 0,
        freeze: str | Iterable[str] = (),
        classes: int | Sequence[str] | Classes | None = None,
        clip_norm: float | None = None,
        ignore_index: int = -100,
        output: str | None = None,
        label_smoothing: float = 0.0,
        class_weights: Sequence[float] | None = None,
        lr_scales: Mapping[str, float] | Literal["auto"] | None = None,
        no_decay: str | Iterable[str] = (),
        accumulate: int = 1,
        ema: float | None = None,
        comm: Any = None,
    ) -> None:
        group = group_of(comm)
        with group.sharing_errors():
            placement = Placement.choose(device, threads, group)
            seed, ignored = checked_seed(seed), checked_ignore_index(ignore_index)
            loss, loss_files = read_loss(loss)
            built_in = loss if isinstance(loss, str) else None
            taken = import_model(model, output, classes, seed, loss=built_in)
            if isinstance(lr_scales, str) and lr_scales == "auto":
                lr_scales = FittedScales()
            weightless = taken.weightless
            matched = matching("freeze", freeze, weightless.weight_names)
            settings = Settings(
                loss,
                taken.output,
                optimizer,
                batch_norm,
                precision,
                seed,
                [name for name in matched if name not in taken.new_head],
                clip_norm,
                ignored,
                math,
                label_smoothing,
                class_weights,
                scales_by_name(lr_scales, weightless.parameters),
                matching("no_decay", no_decay, weightless.parameters),
                accumulate,
                ema,
                MOST_MOMENTUM,
                finds_class_axis=True,
            )
            held = plan(taken, settings, fits_rates=isinstance(lr_scales, FittedScales))
            self._adopt(Engine(held, placement, group), Belongings(optimizer.lr, {}, {}))
        self._model_files, self._loaded_from = [*taken.files, *loss_files], None

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        device: str = "auto",
        threads: int | None = None,
        loss: PythonLoss | None = None,
        comm: Any = None,
    ) -> "Trainer":
        """Resume from a file that `save` wrote. A Python loss must be given again.

        Any number of processes may resume. One that lacks the file gets it from the first.
        """
        group, trainer = group_of(comm), cls.__new__(cls)
        with group.sharing_errors():
            placement = Placement.choose(device, threads, group)
            with (
                everywhere(_path(path), group, trusts_own=True) as own,
                open_checkpoint(own) as file,
            ):
                trainer._adopt(*resume(file, placement, group, loss))
        trainer._model_files, trainer._loaded_from = [], real_path(Path(path))
        return trainer

    def step(self, feeds: Any, target: Any = None) -> float:
        """Train on one batch, and return the loss before the update.

        `feeds` maps input names to arrays, or is the array if there is one input. If the loss or a
        gradient is not finite, nothing changes: `skipped` is set and a TrainingWarning is issued.
        With `comm`, each process gives its own share of the batch, or None if that is empty.
        """
        with self._lock:
            number = self.steps + 1
            with self._engine.group.sharing_errors():
                outcome = self._engine.step(*self._checked_share(feeds, target), self._lr)
            if self.skipped:
                what = "step" if self._engine.settings.accumulate == 1 else "a batch of step"
                message = f"{what} {number} was skipped: {self._why_skipped(outcome)}"
                warnings.warn(message, TrainingWarning, stacklevel=2)
        return outcome.loss

    def calibrate(self, batches: Iterable[Any]) -> None:
        """Fit the restored norms to these feeds, if that is still to be done.

        The model computes the same afterwards. Without this, the first step does it on its batch.
        """
        with self._lock, self._engine.group.sharing_errors():
            self._engine.statistics.calibrate(self._each_checked(batches))

    def update_statistics(self, batches: Iterable[Any]) -> None:
        """Measure the running statistics anew on these feeds, for the weights as they are now."""
        with self._lock, self._engine.group.sharing_errors():
            self._engine.statistics.update(self._each_checked(batches))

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
        if not callable(self._engine.settings.loss):
            self._engine.targets.checked(target)

    def export(self, path: FilePath, *, float32: bool = False) -> None:
        """Write the trained model for inference, as standard ONNX in the file's own types.

        With `float32`, every bf16 and fp16 type becomes float32, and the weights are not rounded.
        """
        state, path = self._engine.state, self._output("the export", path, self._loaded_from)
        with self._lock:
            weightless, weights = state.held.weightless, state.file_weights(state.views[-1])
            write_model(exported_model(weightless, weights, float32=float32), path)

    def export_training_graph(self, path: FilePath, *, optimize: bool = False) -> None:
        """Write one step as a model for stock ORT with the library loaded, with today's state.

        With `optimize`, it is the fused step that a CPU trainer runs, as for `convert`.
        """
        require(isinstance(optimize, bool), f"optimize must be True or False, not {optimize!r}")
        state = self._engine.state
        path = self._output("the training graph", path, self._loaded_from)
        with self._lock:
            if self.restored_norms and not state.progress.calibrated:
                message = "the training graph lacks the folded batch norms; call calibrate first"
                warnings.warn(message, TrainingWarning, stacklevel=2)
            calibrated = state.progress.calibrated
            step = portable_step(state.held, restores_norms=calibrated, optimize=optimize)
            write_model(step, path)

    def save(self, path: FilePath) -> None:
        """Write a checkpoint. An older file is replaced only by a complete one."""
        path = self._output("the checkpoint", path, None)
        with self._lock:
            save(path, self._engine, Belongings(self.lr, self.metadata, self.attachments))

    def weights(self) -> dict[str, Array]:
        """Float32 copies of all parameters and running statistics, as the file would hold them."""
        state = self._engine.state
        with self._lock:
            read = state.file_weights(LIVE)
            return {name: read(name).copy() for name in state.held.weightless.weight_names}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace some or all of what `weights` gives. The optimizer's state stays as it is."""
        with self._lock, self._engine.group.sharing_errors():
            self._engine.state.set_weights(weights, self._engine.group)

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
        return self._engine.state.progress.steps

    @property
    def skipped(self) -> bool:
        """Whether the last step changed nothing, because something in it was not finite."""
        return self._engine.state.progress.skipped

    @property
    def gradient_norm(self) -> float | None:
        """The L2 norm of the last step's gradient before clipping, unless that was skipped."""
        return self._engine.state.progress.gradient_norm

    @property
    def loss_scale(self) -> float | None:
        """None unless some of the model is fp16."""
        return self._engine.state.progress.loss_scale

    @property
    def trained(self) -> tuple[str, ...]:
        """The names of the parameters that a step changes."""
        scales = {norm.scale for norm in self._engine.settings.restored_norms}
        return tuple(name for name in self._engine.signature.trained if name not in scales)

    @property
    def summary(self) -> str:
        """One line on what trains, what does not, and why."""
        state, settings = self._engine.state, self._engine.settings
        weights = state.file_weights(LIVE)
        return str(coverage(state.held.weightless, weights, self.trained, settings.frozen))

    @property
    def restored_norms(self) -> tuple[str, ...]:
        """The names of the filters behind which a folded batch norm was put back."""
        return tuple(norm.weight for norm in self._engine.settings.restored_norms)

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

    def _adopt(self, engine: Engine, belongings: Belongings) -> None:
        self._engine, self._lock = engine, threading.RLock()
        self.lr, self.metadata, self.attachments = belongings

    def _checked_share(self, feeds: Any, target: Any) -> tuple[dict[str, Any] | None, Any]:
        """Returns no feeds for a process that has no example. The others may still have some."""
        settings = self._engine.settings
        if feeds is None and settings.parallel:
            return None, None
        feeds = checked_feeds(feeds, self.inputs)
        if not count_examples(feeds) and settings.parallel:
            return None, None
        arrays = list(feeds.values())
        if not callable(settings.loss):
            target = self._engine.targets.checked(target)
            arrays += target.values()
        require(all(each.size for each in arrays), "the batch is empty")
        return feeds, target

    def _each_checked(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        several = isinstance(batches, Iterable) and not isinstance(batches, Mapping | str)
        require(several and not hasattr(batches, "shape"), "batches must be a list of feeds")
        checked = (checked_feeds(feeds, self.inputs) for feeds in batches)
        return (feeds for feeds in checked if count_examples(feeds))

    def _output(self, role: str, path: FilePath, checkpoint: Path | None) -> Path:
        inputs = [*self._model_files, ("the checkpoint that was loaded", checkpoint)]
        present = [each for each in inputs if each[1] and os.path.exists(each[1])]  # noqa: PTH110
        check_outputs([(role, _path(path))], present)
        return Path(path)

    def _why_skipped(self, outcome: Outcome) -> str:
        if not isfinite(outcome.loss):
            return "the loss is not finite" if outcome.count else "all its labels are ignored"
        scale = "" if self.loss_scale is None else f"; the loss scale is now {self.loss_scale:g}"
        return f"a gradient or a running statistic is not finite{scale}"


def current_model(trainer: Trainer) -> ir.Model:
    """Returns a trainer's model with its live weights, which are valid until its next step."""
    state = trainer._engine.state
    return state.held.weightless.model(state.file_weights(LIVE))


def output_meaning(trainer: Trainer) -> OutputMeaning:
    """Tells what the output that a trainer's loss receives stands for."""
    return describe_output(current_model(trainer), trainer._engine.settings.output)


def counts_for_nothing(trainer: Trainer, target: Array) -> bool:
    """Whether each label of a target is ignored, or is of a class whose weight is 0."""
    checks, ignored = trainer._engine.targets, trainer._engine.settings.ignore_index
    target = on_host("the target", target)
    return bool((target == ignored).all()) or not checks.count(checks.checked(target), 1)


def _path(path: FilePath) -> Path:
    require(isinstance(path, str | os.PathLike), f"a path is needed, not {type(path).__name__}")
    require("\0" not in str(path), f"{path!r} is no file name")
    return Path(path)
