"""Holds the flags that decide a run's result, and schedules each step's rate and examples."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ortgrad.graphs.training.optimizers import Optimizer, optimizer_from_flags
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array

EDITION = 2

_LENGTH = frozenset({"epochs", "steps"})
_SAMPLE = 256
# A small data set needs more epochs, because a few dozen steps leave a new head half trained.
_ENOUGH_STEPS, _MOST_EPOCHS = 200, 20
# The one-cycle shape has PyTorch's defaults.
_RISE, _FIRST_RATE, _LAST_RATE = 0.3, 1 / 25, 1 / 250_000


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Holds the settings of a run, which a checkpoint stores.

    Each field is the flag of its name. A field that was added after the first release has a
    default: what runs did before it existed. A stored recipe that lacks the field takes that
    default, so it goes on as it began. The defaults of new runs are those of the flags.
    """

    epochs: int
    steps: int | None
    batch_size: int | None
    optimizer: str
    lr: float
    schedule: str
    momentum: float
    weight_decay: float | None
    clip_norm: float | None
    loss: str
    loss_on: str | None
    ignore_index: int
    classes: int | None
    freeze: tuple[str, ...]
    batch_norm: str
    precision: str | None
    image_size: tuple[int, int] | None
    normalize: tuple[tuple[float, ...], tuple[float, ...]] | None
    val_split: float
    seed: int
    math: str | None = None
    label_smoothing: float = 0.0
    class_weights: tuple[float, ...] | str | None = None
    lr_scale: tuple[tuple[str, float], ...] = ()
    no_decay: tuple[str, ...] = ()
    accumulate: int = 1
    ema: float | None = None
    keep: str = "last"
    patience: int | None = None
    augment: tuple[str, ...] = ()
    # This is no flag. It is 1 for a run that release 0.1.0 began, which keeps that release's ways.
    edition: int = 1

    def continuing(self, stored: Mapping[str, Any], given: Collection[str]) -> "Recipe":
        """Returns the recipe with which a stored run is resumed.

        Of the flags that are `given` again, only the length and the patience may differ.
        """
        unknown = sorted(stored.keys() - {field.name for field in dataclasses.fields(self)})
        require(not unknown, f"this run has settings that need a newer ortgrad: {unknown}")
        began = Recipe(**{name: _with_tuples(value) for name, value in stored.items()})
        free = {"patience"}.intersection(given).union(() if _LENGTH.isdisjoint(given) else _LENGTH)
        for name in sorted(set(given) - free):
            old, new = getattr(began, name), getattr(self, name)
            how = "without it" if old in (None, ()) else f"with {old}"
            require(old == new, f"--{name.replace('_', '-')} is {new}, but this run began {how}")
        return dataclasses.replace(began, **{name: getattr(self, name) for name in free})

    def make_optimizer(self) -> Optimizer:
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return optimizer_from_flags(self.optimizer, lr=self.lr, momentum=self.momentum, **decay)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Gives the examples and the learning rate of each step.

    Both are functions of the step's number, so a resumed run needs no other state. An epoch has
    whole batches only, because batch norm is poor on a few examples.
    """

    recipe: Recipe
    examples: int
    batch_size: int

    @property
    def epoch_length(self) -> int:
        return self.examples // self.batch_size

    @property
    def length(self) -> int:
        return self.recipe.steps or self.recipe.epochs * self.epoch_length

    def lengthened(self) -> "Schedule":
        """Returns the schedule with more epochs, if its own make too few updates."""
        steps = _ENOUGH_STEPS * self.recipe.accumulate
        epochs = min(math.ceil(steps / self.epoch_length), _MOST_EPOCHS)
        recipe = dataclasses.replace(self.recipe, epochs=max(self.recipe.epochs, epochs))
        return dataclasses.replace(self, recipe=recipe)

    def epoch(self, step: int) -> int:
        return step // self.epoch_length

    def batch(self, step: int) -> Array:
        start = step % self.epoch_length * self.batch_size
        order = _order(self.recipe.seed, self.epoch(step), self.examples)
        return order[start : start + self.batch_size]

    def sample(self) -> list[Array]:
        """Returns the first few batches, which stand for all the training examples."""
        steps = min(math.ceil(_SAMPLE / self.batch_size), self.epoch_length)
        return [self.batch(step) for step in range(steps)]

    def rate(self, step: int) -> float:
        share, done = 1.0, step / self.length
        if self.recipe.schedule == "cosine":
            share = _ease(1, 0, done)
        elif self.recipe.schedule == "one-cycle" and done < _RISE:
            share = _ease(_FIRST_RATE, 1, done / _RISE)
        elif self.recipe.schedule == "one-cycle":
            share = _ease(1, _LAST_RATE, (done - _RISE) / (1 - _RISE))
        return self.recipe.lr * share


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, examples: int) -> Array:
    return np.random.default_rng([seed, epoch, examples]).permutation(examples)


def _ease(start: float, end: float, done: float) -> float:
    """Interpolates from `start` to `end` along half a cosine, as `done` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


def _with_tuples(value: Any) -> Any:
    """Turns the lists that JSON has made of tuples back into tuples."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
