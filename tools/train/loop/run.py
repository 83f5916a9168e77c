"""Runs the training loop, with validation after each epoch, checkpoints, and a stop that saves.

The loop prints only through its `display`, and writes only through its `files`. Every process of a
group runs it. One that has a signal or an error raises that, and the others then raise it too,
before they begin another step.
"""

import contextlib
import dataclasses
import math
import signal
from collections.abc import Iterator

import numpy as np

from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.trainer import Trainer, counts_for_nothing
from ortgrad.opset.core.errors import OrtGradError, blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.signals import Stopped
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.data.feeding import Feeder, Order
from ortgrad.tools.report.scores import wording
from ortgrad.tools.train.checkpoints import BEST, LOG, METADATA_KEY, RunState
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.loop.files import RunFiles
from ortgrad.tools.train.loop.history import History
from ortgrad.tools.train.model import built_in_batch
from ortgrad.tools.train.recipe import Schedule
from ortgrad.tools.train.scoring.scorer import Scorer
from ortgrad.tools.train.scoring.scores import Scores


@dataclasses.dataclass
class TrainingRun:
    trainer: Trainer
    training: Examples
    validation: Examples
    scorer: Scorer
    schedule: Schedule
    state: RunState
    files: RunFiles
    display: Display
    placement: Placement
    group: Group
    facts: dict[str, str]  # These describe the run on its page.

    def __post_init__(self) -> None:
        self.history = History(self.trainer.attachments.get(LOG, b""))
        self._signals: list[int] = []
        inputs, gpu = self.trainer.inputs, self.placement.gpu
        self._feeder = Feeder(self.training, inputs, gpu, uploads_targets=True)
        self._share = self.group.share(self.schedule.batch_size, built_in_batch(inputs) or 1)
        self._is_idle = self._share.start == self._share.stop

    def train(self, checkpoint_every: int) -> Scores | None:
        """Trains to the end, and returns the last validation. A signal raises `Stopped`.

        A signal, an error in the input or a lack of memory saves the steps that were made.
        """
        state, first = self.state, self.state.step
        self.files.begin_log(self.history.text())
        try:
            self.trainer.calibrate(self._sample_feeds())
            scores = self._loop(checkpoint_every)
        except Stopped:
            self._save()
            raise
        except (OrtGradError, MemoryError):
            if state.step > first and self.trainer.steps:
                with contextlib.suppress(OrtGradError, MemoryError):  # The first is to be reported.
                    self._save()
            raise
        return scores

    def score(self, examples: Examples, scorer: Scorer | None = None) -> Scores | None:
        with blame(examples.source.title):
            return (scorer or self.scorer).score(examples, "Validating", self._stop_if_signalled)

    def sample(self) -> Examples:
        """Returns a fixed sample of the training examples."""
        chosen = np.concatenate(self.schedule.sample())
        return dataclasses.replace(self.training, rows=np.sort(self.training.rows[chosen]))

    @property
    def epoch(self) -> int:
        """The number of the epoch that the last step belongs to, from 1."""
        return self.schedule.epoch(self.state.step - 1) + 1

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Records signals for the loop to act on, so that no step or save is ever cut in half."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it, and so do we.
            numbers.append(signal.SIGHUP)
        # Open MPI's launcher passes this one on. On the others it kills without time to save.
        if signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL:
            numbers.append(signal.SIGUSR1)
        before = [signal.signal(n, lambda got, _: self._signals.append(got)) for n in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

    def _loop(self, checkpoint_every: int) -> Scores | None:
        state = self.state
        steps = () if self._is_idle else range(state.step, state.length)
        with (
            self.display.task("Training", state.length, state.step) as advance,
            self._feeder.batches(map(self._order, steps)) as batches,
        ):
            # A run may have been stopped between an epoch's last step and its validation.
            scores = self._end_epoch() if self._epoch_ends or state.finished else None
            while not state.finished:
                self._stop_if_signalled()
                advance(self._step(*next(batches, (None, None))))
                if state.step % checkpoint_every == 0:
                    self._save()
                if self._epoch_ends:
                    scores = self._end_epoch()
        return scores

    @property
    def _epoch_ends(self) -> bool:
        state = self.state
        at_end = state.finished or state.step % self.schedule.epoch_length == 0
        return at_end and state.validated < state.step

    def _order(self, step: int) -> Order:
        recipe = self.schedule.recipe
        chosen = self.schedule.batch(step)[self._share]
        return chosen, Augmentation(recipe.augment, recipe.seed, step)

    def _sample_feeds(self) -> Iterator[dict[str, Array]]:
        for chosen in () if self._is_idle else self.schedule.sample():
            self._stop_if_signalled()
            yield self._feeder.batch(chosen[self._share])[0]

    def _step(self, feeds: dict[str, Array] | None, targets: Array | None) -> str:
        """Makes one training step, and returns the remark for the progress bar."""
        state, schedule, trainer = self.state, self.schedule, self.trainer
        trainer.lr = schedule.rate(state.step)
        loss = trainer.step(feeds, targets)
        if state.step % schedule.epoch_length == 0:
            state.epoch_loss, state.epoch_steps = 0.0, 0
        state.step += 1
        # A batch whose labels are all ignored is skipped too, but it is no sign of divergence.
        empty = trainer.skipped and self._counts_for_nothing(targets)
        if not trainer.skipped:
            state.skips = 0
            state.epoch_loss += loss
            state.epoch_steps += 1
        elif not empty:
            state.skips += 1
        norm = None if trainer.skipped else trainer.gradient_norm
        line = self.history.add_step(
            state.step, self.epoch, None if empty else loss, trainer.lr, norm
        )
        self.files.extend_log(line)
        return f"epoch {self.epoch}, loss {loss:.4g}"

    def _counts_for_nothing(self, targets: Array | None) -> bool:
        own = targets is None or counts_for_nothing(self.trainer, targets)
        return all(self.group.meet("judging a skipped step", own))

    def _end_epoch(self) -> Scores | None:
        """Validates, saves and reports. The state changes only once the validation is complete."""
        state, recipe, line = self.state, self.schedule.recipe, b""
        learnt = self.trainer.steps > 0
        require(learnt or not state.finished, "every step was skipped, so nothing was learnt")
        # Measuring twice would change a quantised model, whose rounding follows its statistics.
        is_stale = recipe.edition > 1 and state.measured < state.step
        if is_stale and (len(self.validation) or state.finished):
            self.trainer.update_statistics(self._sample_feeds())
            state.measured = state.step
        scores = self.score(self.validation)
        loss = state.epoch_loss / state.epoch_steps if state.epoch_steps else math.nan
        if state.validated < state.step:
            self._rank(scores)
            state.validated = state.step
            line = self.history.add_epoch(state.step, self.epoch, loss, scores)
        self._save()
        self.files.extend_log(line)
        ending = "" if scores is None else f", validation {wording.brief(scores)}"
        self.display.result(f"Epoch {self.epoch}, step {state.step}: loss {loss:.4g}{ending}")
        return scores

    def _rank(self, scores: Scores | None) -> None:
        """Keeps the model if it is the best so far, and counts the epochs without progress.

        A lower loss at the same score makes a model the best, but is no progress.
        """
        if scores is None:
            return
        state, merit = self.state, list(scores.merit)
        best, usable = state.best_merit or [-math.inf], all(map(math.isfinite, merit))
        if usable and merit > best:
            if self.schedule.recipe.keep == "best":
                files = self.files.exported(self.trainer)
                self.trainer.attachments.update({BEST + name: data for name, data in files.items()})
            state.best_step, state.best_merit = state.step, merit
        state.stale_epochs = 0 if usable and merit[0] > best[0] else state.stale_epochs + 1

    def _save(self) -> None:
        self.trainer.metadata = {METADATA_KEY: dataclasses.asdict(self.state)}
        self.trainer.attachments[LOG] = self.history.text()
        self.files.save(self.trainer)

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise Stopped(self._signals[0])
