"""A trainer's buffers, and the two sessions that run on them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortgrad.graphs.ir.collector import collector_paused
from ortgrad.graphs.training.build.forward import evaluation_graph
from ortgrad.graphs.training.build.losses import target_input
from ortgrad.graphs.training.build.step import (
    DROPOUT_KEY,
    LEARNING_RATE,
    LOSS_SCALE,
    STATUS,
    shape_output,
    step_graph,
)
from ortgrad.graphs.training.build.weightless_model import WeightlessModel, Weights
from ortgrad.graphs.training.run.bound import BoundRunner, Placement
from ortgrad.graphs.training.run.buffers import Buffers, allocate_sets
from ortgrad.graphs.training.run.progress import FIRST_LOSS_SCALE, Progress
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array


class Engine:
    """With a `progress` to resume from, `weights` must give the optimizer's state too."""

    @collector_paused()
    def __init__(
        self,
        weightless: WeightlessModel,
        settings: Settings,
        weights: Weights,
        placement: Placement,
        progress: Progress | None = None,
    ) -> None:
        model, signature = step_graph(weightless, weights, settings)
        self.weightless, self.settings, self.signature = weightless, settings, signature
        first_scale = FIRST_LOSS_SCALE if LOSS_SCALE in signature.controls else None
        self.progress = progress or Progress(first_scale)

        shapes = weightless.weight_shapes() | signature.state
        stored = set(weightless.weight_names if progress is None else shapes)
        self._sets = allocate_sets(shapes, signature.state, weights, stored, placement.gpu)
        self._status = np.zeros(2, np.float32)
        self._shapes = {name: np.zeros(rank, np.int64) for name, rank in signature.ranks.items()}
        results = {shape_output(name): array for name, array in self._shapes.items()}
        self._placement = placement
        self._stepper = BoundRunner(model, self._sets, placement, results | {STATUS: self._status})
        self.cpu_fallbacks = self._stepper.cpu_fallbacks
        self._evaluator: BoundRunner | None = None

    @property
    def buffers(self) -> Buffers:
        return self._sets[self.progress.side]

    def read(self, name: str) -> Array:
        return self.buffers[name].read()

    def step(self, feeds: Mapping[str, Any], targets: Mapping[str, Array], lr: float) -> float:
        """The run writes only to the spare buffers, so an error or interrupt changes nothing."""
        before = self.progress
        controls = {
            LEARNING_RATE: np.array(lr, np.float32),
            LOSS_SCALE: np.array(before.loss_scale or 1, np.float32),
            DROPOUT_KEY: np.array([self.settings.seed, before.steps], np.int64),
        }
        given = {name: controls[name] for name in self.signature.controls}
        given |= {target_input(name): array for name, array in targets.items()}
        check_shapes = self.signature.contract.check_shapes
        try:
            self._stepper.run_on(before.side, {**feeds, **given})
        except InputError:
            # ORT would blame a node of the loss for what is most likely the target's shape.
            outputs = zip(self.signature.outputs, self.evaluate(feeds), strict=True)
            check_shapes(targets, {o.name: y.shape for o, y in outputs if o.name in self._shapes})
            raise
        check_shapes(targets, {name: tuple(sizes.tolist()) for name, sizes in self._shapes.items()})

        loss, norm = map(float, self._status)
        finite = math.isfinite(loss) and math.isfinite(norm)
        self.progress = before.after_step(norm) if finite else before.after_skip(loss)
        return loss

    def evaluate(self, feeds: Mapping[str, Any]) -> list[Array]:
        if self._evaluator is None:
            model = evaluation_graph(self.weightless, self.read, self.settings)
            self._evaluator = BoundRunner(model, self._sets, self._placement)
        return self._evaluator.run_on(self.progress.side, feeds)
