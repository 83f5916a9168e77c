"""Runs the graphs of a step on a trainer's state."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.collector import collector_paused
from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.losses import target_input
from ortgrad.graphs.training.build.python_loss import DRAWN, OUTPUT, seed_input
from ortgrad.graphs.training.build.step import (
    DROPOUT_KEY,
    LOSS_SCALE,
    Signature,
    TrainingPass,
    Variant,
    shape_output,
    update_graph,
)
from ortgrad.graphs.training.build.update import (
    GRADIENT_FACTOR,
    KEEP_SUMS,
    LEARNING_RATE,
    STATUS,
    sum_name,
)
from ortgrad.graphs.training.norms.modes import FEWEST_EXAMPLES
from ortgrad.graphs.training.parallel.agreement import agree, require_same
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import BoundRunner, Placement
from ortgrad.graphs.training.run.buffers import BY_BATCH, BY_UPDATE
from ortgrad.graphs.training.run.feeds import count_examples
from ortgrad.graphs.training.run.progress import FIRST_LOSS_SCALE, Progress
from ortgrad.graphs.training.run.python_loss import call_loss
from ortgrad.graphs.training.run.replicas import STEPPING, Outcome, combine, starting_facts
from ortgrad.graphs.training.run.state import TrainingState
from ortgrad.graphs.training.run.statistics import Feeds, Statistics
from ortgrad.graphs.training.run.target_checks import TargetChecks
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array

# Each process draws its dropout masks from a seed of its own, far from those that users choose.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class _Stage:
    """A graph that writes some groups of the state, all but the tensors in `unchanged`."""

    runner: BoundRunner
    unchanged: Collection[str]
    idle: Sequence[str]  # The parameters that it does not train.


class Engine:
    """Builds the sessions of a trainer as its batches need them, and runs its steps.

    With a `progress` to resume from, the model's `weights` must give all other state too.
    """

    @collector_paused()
    def __init__(
        self, held: HeldModel, placement: Placement, group: Group, progress: Progress | None = None
    ) -> None:
        self.settings = settings = dataclasses.replace(held.settings, parallel=group.size > 1)
        held = dataclasses.replace(held, settings=settings)
        self._placement, self.group, self._serial = placement, group, group.meetings
        forward = TrainingPass(held, Variant())
        model, signature = forward.outputs() if callable(settings.loss) else forward.step()
        self.signature, shapes = signature, held.shapes
        by_batch = {name: shapes[name] for name in signature.statistics}
        if settings.is_fused:
            by_update = {n: shape for n, shape in signature.state.items() if n not in by_batch}
        else:
            by_batch |= {sum_name(name): shapes[name] for name in signature.trained}
            _, by_update = update_graph(held, signature.trained, signature.statistics)
        first = Progress(FIRST_LOSS_SCALE if signature.scales_the_loss else None)
        changing, resumed = {BY_UPDATE: by_update, BY_BATCH: by_batch}, progress is not None
        self.state = TrainingState(
            held, changing, progress or first, placement.gpu, resumed=resumed
        )
        self.statistics = Statistics(self.state, placement, signature.statistics, group)
        self.targets = TargetChecks(signature.contract, placement.gpu)

        self._status = np.zeros(2, np.float32)
        self._shapes = {name: np.zeros(rank, np.int64) for name, rank in signature.ranks.items()}
        self._steps: dict[Variant, _Stage] = {}
        self._updates: dict[tuple[str, ...], _Stage] = {}
        self._forwards: dict[frozenset[str], BoundRunner] = {}
        self._evaluator: BoundRunner | None = None
        if callable(settings.loss):
            runner = self._forwards[frozenset()] = self._reading(model)
        else:
            self._steps[Variant()] = self._step_stage(model, signature)
            runner = self._steps[Variant()].runner
        self.cpu_fallbacks = runner.cpu_fallbacks
        if settings.parallel:
            agree(group, "making a trainer", starting_facts(self.state, placement.gpu))

    def step(self, feeds: Feeds | None, target: Any, lr: float) -> Outcome:
        """Trains on one batch, of which this process has these feeds, or none.

        `target` has been checked, unless it is for a Python loss. Runs write only to spare buffers,
        and the progress changes in one assignment, so an error or an interrupt changes nothing.
        """
        settings, own = self.settings, 0 if feeds is None else count_examples(feeds)
        facts = {"the trainer that they step": self._serial, "lr": lr}
        shares, all_facts = zip(*self.group.meet(STEPPING, (own, facts)), strict=True)
        require_same(all_facts)
        require(any(shares), "the batch is empty")
        # Calibration rescales the filters, so it waits while a sum of their gradients is pending.
        if sum(shares) >= FEWEST_EXAMPLES and not self.state.progress.pending_count:
            self.statistics.calibrate([] if feeds is None else [feeds])

        progress = self.state.progress
        if feeds is None:
            self._complete(progress, self.state.store.members(BY_BATCH), self.signature.trained)
        outcome = Outcome() if feeds is None else self._differentiate(progress, feeds, target, lr)
        if not settings.is_fused:
            outcome = combine(self.group, self.state.store, progress.side, outcome)
        progress = self._advanced(progress, outcome, lr).after_call(settings.accumulate)
        with self.group.meeting(STEPPING):
            self.state.progress = progress
        return outcome

    def evaluate(self, feeds: Feeds) -> list[Array]:
        state = self.state
        if self._evaluator is None:
            read = functools.partial(state.buffers, state.views[-1])
            model = state.held.evaluation_graph()
            self._evaluator = BoundRunner(model, self._placement, read, frequent=False)
        return list(self._evaluator.run_on(state.progress.side, feeds).values())

    def _differentiate(self, progress: Progress, feeds: Feeds, target: Any, lr: float) -> Outcome:
        """Adds the gradients to the sums in the spare buffers. A fused run applies them instead."""
        settings, contract = self.settings, self.signature.contract
        calls = progress.steps * settings.accumulate + progress.pending_calls
        seed = settings.seed ^ (self.group.rank * _SEED_STRIDE % 2**63)
        given = {**feeds, DROPOUT_KEY: np.array([seed, calls], np.int64)}
        resting, examples = self.statistics.resting(feeds), count_examples(feeds)
        if callable(settings.loss):
            loss, variant = self._python_loss(progress, given, target, resting)
            count = float(examples)
            if not math.isfinite(loss):
                return Outcome(loss, math.nan, count, examples)
        else:
            given |= {target_input(name): array for name, array in target.items()}
            variant = Variant(contract.is_soft(target), resting)
            count = 0.0 if settings.is_fused else float(self.targets.count(target, examples))
        given |= _scalars(
            {
                LEARNING_RATE: lr,
                LOSS_SCALE: progress.loss_scale or 1,
                KEEP_SUMS: self._keeps_sums(progress),
                GRADIENT_FACTOR: count or 1,
            }
        )
        if variant not in self._steps:
            self._steps[variant] = self._step_stage(*TrainingPass(self.state.held, variant).step())
        stage = self._steps[variant]
        if callable(settings.loss):
            stage.runner.run_on(progress.side, given)
        else:
            self._run_checking_shapes(stage.runner, progress, feeds, given, target)
            loss = float(self._status[0])
        if settings.is_fused and not math.isfinite(loss):  # The count is needed to tell why.
            count = self.targets.count(target, examples)
        self._complete(progress, stage.unchanged, () if settings.is_fused else stage.idle)
        return Outcome(loss, float(self._status[1]), count, examples, stage.idle)

    def _keeps_sums(self, progress: Progress) -> bool:
        """Says whether to add to the earlier sums. All hold them, so only the first does."""
        return progress.pending_count > 0 and self.group.is_first

    def _complete(self, progress: Progress, unchanged: Iterable[str], idle: Iterable[str]) -> None:
        """Fills the spare buffers that a run has not written, among them the sums of `idle`."""
        store = self.state.store
        cleared = set() if self._keeps_sums(progress) else {*map(sum_name, idle)}
        store.carry_over(progress.side, {*unchanged} - cleared)
        for name in cleared:
            store.spare(progress.side)[name].write(np.zeros(()))

    def _advanced(self, progress: Progress, outcome: Outcome, lr: float) -> Progress:
        """Returns the progress after a batch, and makes the update if one is due."""
        settings = self.settings
        if not outcome.is_finite:
            progress = progress.after_skip(outcome.loss)
        elif settings.is_fused:
            progress = progress.flipped(BY_UPDATE | BY_BATCH).after_gradients(0, ())
            progress = progress.after_update(outcome.norm)
        else:
            trained = {*self.signature.trained}.difference(outcome.idle)
            progress = progress.flipped(BY_BATCH).after_gradients(outcome.count, trained)
        is_due = progress.pending_calls + 1 == settings.accumulate and progress.pending_count
        return self._update(progress, lr) if is_due else progress

    def _update(self, progress: Progress, lr: float) -> Progress:
        """Applies the mean of the gradients that have been summed."""
        parameters = tuple(progress.pending_parameters)
        if parameters not in self._updates:
            pending = set(parameters)
            ordered = tuple(name for name in self.signature.trained if name in pending)
            model, state = update_graph(self.state.held, ordered, self.signature.statistics)
            self._updates[parameters] = self._stage(model, BY_UPDATE, state, ordered, {})
        stage = self._updates[parameters]
        controls = {LEARNING_RATE: lr, GRADIENT_FACTOR: 1 / progress.pending_count}
        stage.runner.run_on(progress.side, _scalars(controls))
        if not math.isfinite(norm := float(self._status[1])):
            return progress.after_skip(norm)
        self.state.store.carry_over(progress.side, stage.unchanged)
        return progress.flipped(BY_UPDATE).after_update(norm)

    def _python_loss(
        self, progress: Progress, given: dict[str, Any], target: Any, resting: frozenset[str]
    ) -> tuple[float, Variant]:
        """Calls the loss on the outputs, and adds to `given` what the backward pass needs."""
        if resting not in self._forwards:
            model, _ = TrainingPass(self.state.held, Variant(resting=resting)).outputs()
            self._forwards[resting] = self._reading(model)
        found = self._forwards[resting].run_on(progress.side, given)
        outputs = {name[len(OUTPUT) :]: y for name, y in found.items() if name.startswith(OUTPUT)}
        assert callable(self.settings.loss)
        loss, gradients = call_loss(self.settings.loss, outputs, target)
        given |= {name: array for name, array in found.items() if name.startswith(DRAWN)}
        given |= {seed_input(name): array.ravel() for name, array in gradients.items()}
        return loss, Variant(resting=resting, outputs=tuple(gradients))

    def _run_checking_shapes(
        self,
        runner: BoundRunner,
        progress: Progress,
        feeds: Feeds,
        given: Feeds,
        targets: Mapping[str, Array],
    ) -> None:
        check_shapes = self.signature.contract.check_shapes
        try:
            runner.run_on(progress.side, given)
        except InputError:
            # ORT would blame a node of the loss for what is most likely the target's shape.
            outputs = zip(self.signature.outputs, self.evaluate(feeds), strict=True)
            check_shapes(targets, {o.name: y.shape for o, y in outputs if o.name in self._shapes})
            raise
        check_shapes(targets, {name: tuple(sizes.tolist()) for name, sizes in self._shapes.items()})

    def _step_stage(self, model: ir.Model, signature: Signature) -> _Stage:
        groups = BY_UPDATE | BY_BATCH if self.settings.is_fused else BY_BATCH
        shapes = {shape_output(name): array for name, array in self._shapes.items()}
        return self._stage(model, groups, signature.state, signature.trained, shapes)

    def _stage(
        self,
        model: ir.Model,
        groups: int,
        written: Collection[str],
        trained: tuple[str, ...],
        results: Mapping[str, Array],
    ) -> _Stage:
        store, results = self.state.store, {**results, STATUS: self._status}
        runner = BoundRunner(model, self._placement, store.current, store.spare, results)
        idle = sorted({*self.signature.trained}.difference(trained))
        return _Stage(runner, store.members(groups).difference(written), idle)

    def _reading(self, model: ir.Model) -> BoundRunner:
        return BoundRunner(model, self._placement, self.state.store.current)


def _scalars(values: Mapping[str, float]) -> dict[str, Array]:
    return {name: np.array(value, np.float32) for name, value in values.items()}
