"""The part of a trainer's state that lives on the host."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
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

    `side` tells which buffers hold the current state. `loss_scale` is None without fp16.
    The `pending` fields describe the calls of `step` whose gradients wait for an update.
    """

    loss_scale: float | None = None
    steps: int = 0
    steps_at_scale: int = 0
    skipped: bool = False
    gradient_norm: float | None = None
    side: int = 0
    pending_calls: int = 0
    pending_count: float = 0.0  # The sum of what each of their losses is a mean over.
    pending_parameters: Sequence[str] = ()  # Those that have a gradient so far.
    calibrated: bool = False  # Whether the restored norms have seen data.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Progress":
        progress = cls(**fields)
        for name in ("steps", "steps_at_scale", "pending_calls"):
            checked_integer(name, getattr(progress, name), 0, 2**62)
        checked_number("pending_count", progress.pending_count)
        if progress.loss_scale is not None:
            require(checked_number("loss_scale", progress.loss_scale) > 0, "loss_scale is 0")
        return dataclasses.replace(progress, side=0)

    def flipped(self, groups: int) -> "Progress":
        """The spare buffers of these groups become the current ones."""
        return dataclasses.replace(self, side=self.side ^ groups)

    def after_gradients(self, count: float, parameters: Iterable[str]) -> "Progress":
        return dataclasses.replace(
            self,
            skipped=False,
            pending_count=self.pending_count + float(count),
            pending_parameters=sorted({*self.pending_parameters, *parameters}),
        )

    def after_call(self, accumulate: int) -> "Progress":
        """Counts a call of `step`. After the last one of an update, nothing is pending."""
        if self.pending_calls + 1 < accumulate:
            return dataclasses.replace(self, pending_calls=self.pending_calls + 1)
        return dataclasses.replace(self, pending_calls=0, pending_count=0.0, pending_parameters=())

    def after_update(self, gradient_norm: float) -> "Progress":
        scale, streak = self.loss_scale, self.steps_at_scale + 1
        if scale is not None and streak >= GROWTH_INTERVAL:
            scale, streak = min(scale * 2, _LOSS_SCALES[1]), 0
        return dataclasses.replace(
            self,
            loss_scale=scale,
            steps=self.steps + 1,
            steps_at_scale=streak,
            gradient_norm=gradient_norm,
        )

    def after_skip(self, loss: float) -> "Progress":
        """The scale is not to blame if the loss itself is not finite."""
        scale, streak = self.loss_scale, self.steps_at_scale
        if scale is not None and math.isfinite(loss):
            scale, streak = max(scale / 2, _LOSS_SCALES[0]), 0
        return dataclasses.replace(
            self, loss_scale=scale, steps_at_scale=streak, skipped=True, gradient_norm=None
        )
