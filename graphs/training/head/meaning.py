"""Tells what an output of a classifier holds: logits or probabilities, and of how many classes."""

import contextlib
import dataclasses
import re

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.training.head.activation import Activation, Probabilities, probabilities_in
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import DATA_TYPES, Array

_AUXILIARY = re.compile(r"(?<![a-z])aux", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class OutputMeaning:
    """Describes an output, whose classes lie along `axis`.

    `activation` is None for logits. `width` is the size of that axis, if it is fixed. If a single
    unit's axis was squeezed away, `axis` is the rank. `scale` is the value that means certainty.
    """

    name: str
    activation: Activation | None
    axis: int
    width: int | None
    scale: float = 1.0

    def probabilities(self, output: Array, *, exclusive: bool | None = None) -> Array:
        """Returns the probabilities that an output stands for, in float64 and in its shape.

        Logits get a softmax if `exclusive`, and else a sigmoid. By default only one unit does.
        """
        y = np.asarray(output, np.float64)
        if self.activation is not None:
            return np.exp(y) if self.activation.is_logarithmic else y / self.scale
        if exclusive or (exclusive is None and self.width != 1):
            powers = np.exp(y - y.max(self.axis, keepdims=True))
            return np.asarray(powers / powers.sum(self.axis, keepdims=True))
        return np.asarray(np.exp(-np.logaddexp(0, -y)))


def float_outputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.outputs if value.dtype in (None, *DATA_TYPES)]


def choose_output(model: ir.Model, name: str | None) -> ir.Value:
    """Returns the output of this name, or else the first of a float type that is not auxiliary."""
    floats = float_outputs(model)
    require(bool(floats), "the model has no float32, bf16 or fp16 output")
    if name is None:
        return min(floats, key=is_auxiliary)
    names = [value.name for value in floats]
    require(isinstance(name, str) and name in names, f"output must be one of {names}, not {name!r}")
    return floats[names.index(name)]


def is_auxiliary(value: ir.Value) -> bool:
    return _AUXILIARY.search(value.name or "") is not None


def describe_output(model: ir.Model, name: str | None = None) -> OutputMeaning:
    """Describes an output of a loaded model, by default the one that a trainer would choose."""
    with contextlib.suppress(InputError):  # A quantised model that cannot train is read as it is.
        model = without_rounding(model)
    output, axes = choose_output(model, name), Axes(model)
    found = probabilities_in(axes, output)
    axis = class_axis(axes, output, found)
    rank, width = len(axes.shape(output)), axes.width(output, axis)
    if rank == 1 or squeezed_unit(axes, output, found):
        axis, width = rank, 1
    activation, scale = (found.activation, found.scale) if found else (None, 1.0)
    return OutputMeaning(output.name or "", activation, axis, width, scale)


def squeezed_unit(axes: Axes, output: ir.Value, found: Probabilities | None) -> list[ir.Node]:
    """Returns `Axes.squeezing`, unless the output is a choice among tokens by their scores."""
    chooses = len(axes.shape(output)) == 2 if found is None else found.activation.is_exclusive
    return [] if chooses else axes.squeezing(output)


def class_axis(axes: Axes, output: ir.Value, found: Probabilities | None) -> int:
    """Returns the axis of the softmax, or else that of the last layer's units.

    Without either it is axis 1, unless only the last axis has a fixed size.
    """
    if found is not None and found.axis is not None:
        return found.axis
    if (axis := axes.unit_axis(output)) is not None:
        return axis
    last = len(axes.shape(output)) - 1
    return last if last > 1 and axes.width(output, last) and not axes.width(output, 1) else 1
