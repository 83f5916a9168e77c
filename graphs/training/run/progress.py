"""The part of a trainer's state that lives on the host."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from ortgrad.graphs.training.optimizers import checked_number
from ortgrad.graphs.training.settings import checked_integer
from ortgrad.opset.core.errors import require

FIRST_LOSS_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
_LOSS_SCALES = (2.0**-16, 2.0**24)


@dataclasses.dataclass(frozen=True)
class Progress:
    """Replaced in one assignment, so an interrupt finds a step either done or not begun.

    `side` is the set of buffers that holds the current state. `loss_scale` is None without fp16.
    """

    loss_scale: float | None = None
    steps: int = 0
    steps_at_scale: int = 0
    skipped: bool = False
    gradient_norm: float | None = None
    side: int = 0

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Progress":
        progress = cls(**fields)
        for name in ("steps", "steps_at_scale"):
            checked_integer(name, getattr(progress, name), 0, 2**62)
        if progress.loss_scale is not None:
            require(checked_number("loss_scale", progress.loss_scale) > 0, "loss_scale is 0")
        return dataclasses.replace(progress, side=0)

    def after_step(self, gradient_norm: float) -> "Progress":
        scale, streak = self.loss_scale, self.steps_at_scale + 1
        if scale is not None and streak >= GROWTH_INTERVAL:
            scale, streak = min(scale * 2, _LOSS_SCALES[1]), 0
        return Progress(scale, self.steps + 1, streak, False, gradient_norm, 1 - self.side)

    def after_skip(self, loss: float) -> "Progress":
        """The scale is not to blame if the loss itself is not finite."""
        scale, streak = self.loss_scale, self.steps_at_scale
        if scale is not None and math.isfinite(loss):
            scale, streak = max(scale / 2, _LOSS_SCALES[0]), 0
        return Progress(scale, self.steps, streak, True, None, self.side)
