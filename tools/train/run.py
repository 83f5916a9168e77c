"""Runs the training loop, with validation after each epoch, checkpoints, and a stop that saves."""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortgrad.graphs.files.writing import keep_copy
from ortgrad.graphs.training.trainer import Trainer
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.text import count
from ortgrad.tools.train.checkpoints import METADATA_KEY, RunState
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.model import built_in_batch
from ortgrad.tools.train.recipe import Recipe, Schedule

# The run fails after this many skipped steps in a row. fp16's loss scale needs at most 40 to find
# its level.
MOST_SKIPS = 50


@dataclasses.dataclass
class TrainingRun:
    trainer: Trainer
    training: Examples
    validation: Examples
    schedule: Schedule
    state: RunState
    output: Path
    checkpoint: Path
    replaces_a_run: bool  # Whether the checkpoint still holds another run, which has finished.
    display: Display
    _signals: list[int] = dataclasses.field(default_factory=list)

    def finish(self, checkpoint_every: int) -> int | None:
        """Train to the end and write the model, or return the signal that stopped the run."""
        state = self.state
        with self._catching_signals():
            with self.display.task("Training", state.length, state.step) as advance:
                while state.step < state.length and not self._signals:
                    advance(self._step())
                    epoch_ends = state.step % self.schedule.epoch_length == 0
                    if state.step < state.length and epoch_ends:
                        self._save()
                        self._report()
                    elif state.step < state.length and state.step % checkpoint_every == 0:
                        self._save()
                self._save()
            if state.step < state.length:
                saved = f"Stopped after step {state.step:,}, and saved {self.checkpoint}"
                self.display.note(f"{saved}. Add --resume to continue.")
                return self._signals[0]
            require(self.trainer.steps > 0, "every step was skipped, so nothing was learnt")
            self.trainer.export(self.output)
            self._report()
            self.display.result(f"Wrote {self.output}.")
        return None

    def _step(self) -> str:
        """Makes one training step, and returns the remark for the progress bar."""
        state, schedule, trainer = self.state, self.schedule, self.trainer
        if state.step % schedule.epoch_length == 0:
            state.epoch_loss, state.epoch_steps = 0.0, 0
        trainer.lr = schedule.rate(state.step)
        augmentation = Augmentation(schedule.recipe.augment, schedule.recipe.seed, state.step)
        batch = self.training.batch(schedule.batch(state.step), trainer.inputs, augmentation)
        loss = trainer.step(*batch)
        state.step += 1
        state.skips = state.skips + 1 if trainer.skipped else 0
        lost = f"{count(MOST_SKIPS, 'step')} in a row were skipped"
        require(state.skips < MOST_SKIPS, f"{lost}; try a lower --lr, or --clip-norm")
        if not trainer.skipped:
            state.epoch_loss += loss
            state.epoch_steps += 1
        return f"epoch {schedule.epoch(state.step - 1) + 1}, loss {loss:.4g}"

    def _save(self) -> None:
        if self.replaces_a_run:
            kept, self.replaces_a_run = keep_copy(self.checkpoint, avoid=[self.output]), False
            self.display.note(f"{self.checkpoint} held a finished run. It is kept as {kept}.")
        self.trainer.metadata = {METADATA_KEY: dataclasses.asdict(self.state)}
        self.trainer.save(self.checkpoint)

    def _report(self) -> None:
        state = self.state
        loss = state.epoch_loss / state.epoch_steps if state.epoch_steps else math.nan
        epoch = self.schedule.epoch(state.step - 1) + 1
        self.display.result(f"Epoch {epoch}, step {state.step}: loss {loss:.4g}{self._validate()}")

    def _validate(self) -> str:
        """Scores the validation set, and returns the text that ends the epoch's line.

        The text is empty if a signal cuts the validation short.
        """
        size, examples, recipe = self.schedule.batch_size, self.validation, self.schedule.recipe
        total, counted = 0.0, 0
        with self.display.task("Validating", math.ceil(len(examples) / size)) as advance:
            for start in range(0, len(examples), size):
                if self._signals:
                    return ""
                chosen = np.arange(start, min(start + size, len(examples)))
                padded = np.resize(chosen, built_in_batch(self.trainer.inputs) or len(chosen))
                feeds, targets = examples.batch(padded, self.trainer.inputs)
                predicted, real = self.trainer.predict(feeds), slice(len(chosen))
                shapes = f"{list(targets.shape[1:])}, not {list(predicted.shape[1:])}"
                require(predicted.shape == targets.shape, f"validation targets have shape {shapes}")
                scores = _scores(recipe, predicted[real], targets[real])
                total, counted = total + float(scores.sum(dtype=np.float64)), counted + scores.size
                advance("")
        if not counted:
            return ""
        if recipe.loss in ("mse", "l1"):
            return f", validation {recipe.loss} {total / counted:.4g}"
        return f", validation accuracy {total / counted:.2%}"

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Records signals for the loop to act on, so that no step or save is ever cut in half."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it, and so do we.
            numbers.append(signal.SIGHUP)
        before = [signal.signal(n, lambda got, _: self._signals.append(got)) for n in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)


def _scores(recipe: Recipe, predicted: Array, targets: Array) -> Array:
    """Returns a score for each target: whether it was predicted, or the regression's error."""
    if recipe.loss == "cross_entropy":
        return np.asarray((predicted == targets)[targets != recipe.ignore_index])
    if recipe.loss == "binary_cross_entropy":
        return np.asarray(predicted == (targets > 0.5))
    error = predicted.astype(np.float64) - targets.astype(np.float64)
    return np.square(error) if recipe.loss == "mse" else np.abs(error)
