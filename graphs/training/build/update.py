"""Writes what a step does with its gradients: adds them to a sum, or checks and applies them."""

import functools
import operator
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.training.build.writer import StepWriter, total
from ortgrad.graphs.training.optimizers import State, begin_updates
from ortgrad.graphs.training.settings import Settings

LEARNING_RATE = "train/learning_rate"
STATUS = "train/status"
# What the earlier sums are kept by, 0 or 1, and what the gradients are multiplied by.
KEEP_SUMS, GRADIENT_FACTOR = "train/keep_sums", "train/gradient_factor"

_CLIP_MARGIN = 1e-6  # As in PyTorch's clip_grad_norm_.

ByWeight = Mapping[ir.Value, ir.Value]


def sum_name(parameter: str) -> str:
    """Names the state that holds the sum of a parameter's gradients since the last update."""
    return f"train/gradient/{parameter}"


def average_name(weight: str) -> str:
    """Names the state that holds a weight's exponential moving average."""
    return f"train/average/{weight}"


class Gradients:
    """Holds the gradient of each parameter. `factor` turns those into the true ones."""

    def __init__(self, writer: StepWriter, values: ByWeight, factor: ir.Value | None) -> None:
        self._writer, self._values, self._factor = writer, values, factor
        self._squares = []
        for parameter, gradient in values.items():
            with writer.section(f"train/norm/{parameter.name}", after=gradient.producer()) as op:
                true = gradient * factor if factor else gradient
                self._squares.append(total(op, true * true, len(parameter.shape or ())))
        with writer.section("train/check") as op:
            self._norm = op("Sqrt", functools.reduce(operator.add, self._squares))

    def report(self, loss: ir.Value | float, statistics: Collection[ir.Value]) -> None:
        """Outputs the loss and the gradient's norm. A run counts only if both are finite."""
        with self._writer.section("train/check") as op:
            norm = self._norm
            if statistics:  # A variance can overflow while every gradient stays finite.
                norm = norm + total(
                    op, op.concat(*(op("Reshape", s, [-1]) for s in statistics)) * 0.0, 1
                )
            self._writer.add_output(op("Where", np.array([True, False]), loss, norm), STATUS, [2])

    def accumulate(self) -> None:
        """Adds each gradient to its sum."""
        writer = self._writer
        keep, share = writer.add_input(KEEP_SUMS), writer.add_input(GRADIENT_FACTOR)
        for (parameter, gradient), square in zip(self._values.items(), self._squares, strict=True):
            assert parameter.name is not None and parameter.shape is not None
            earlier = writer.add_input(sum_name(parameter.name), parameter.shape.numpy())
            with writer.section(f"train/accumulate/{parameter.name}", square.producer()) as op:
                true = gradient * self._factor if self._factor else gradient
                kept = op("Where", op("Greater", keep, 0.0), earlier, 0.0)
                writer.carry(earlier, kept + true * share)

    def apply(self, settings: Settings, first: ir.Node | None) -> None:
        """Updates each parameter. What they share is computed behind the node `first`."""
        writer, factor = self._writer, self._factor
        groups = {parameter: _group(settings, parameter) for parameter in self._values}
        with writer.section("train/optimizer", after=first) as op:
            rate, shared = writer.add_input(LEARNING_RATE), State(writer)
            updates = {
                (scale, decays): begin_updates(
                    settings.optimizer,
                    shared,
                    op,
                    rate if scale == 1 else rate * scale,
                    decays=decays,
                )
                for scale, decays in dict.fromkeys(groups.values())
            }
        if settings.clip_norm is not None:
            with writer.section("train/clip") as op:
                shrink = op("Min", settings.clip_norm / (self._norm + _CLIP_MARGIN), 1.0)
                factor = shrink * factor if factor else shrink

        for (parameter, gradient), square in zip(self._values.items(), self._squares, strict=True):
            # Unless it must wait for the norm, a gradient is used while it is in the cache.
            after = square.producer() if first and settings.clip_norm is None else None
            with writer.section(f"train/update/{parameter.name}", after) as op:
                true = gradient * factor if factor else gradient
                new = updates[groups[parameter]](op, State(writer, parameter), parameter, true)
                writer.carry(parameter, new)
                _average(writer, settings, parameter, new)


def average_statistics(writer: StepWriter, settings: Settings, statistics: ByWeight) -> None:
    with writer.section("train/average"):
        for old, new in statistics.items():
            _average(writer, settings, old, new)


def _average(writer: StepWriter, settings: Settings, weight: ir.Value, new: ir.Value) -> None:
    if settings.ema is not None:
        State(writer, weight).average("average", new, settings.ema)


def _group(settings: Settings, parameter: ir.Value) -> tuple[float, bool]:
    """Returns a parameter's factor on the learning rate, and whether it decays."""
    name = parameter.name or ""
    return settings.lr_scales.get(name, 1.0), name not in settings.no_decay
