"""Gives a loss the logits behind an output, so that no activation is applied twice."""

import dataclasses
import math
import warnings

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import discard, hand_over
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.training.head.activation import Activation, Probabilities, probabilities_in
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.graphs.training.head.meaning import choose_output, class_axis, squeezed_unit
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError, TrainingWarning
from ortgrad.opset.core.numerics import FLOAT32

# Whether a loss takes the classes to exclude each other, as a softmax does.
_EXCLUSIVE = {"cross_entropy": True, "binary_cross_entropy": False}
_LEAST_PROBABILITY = 1e-12
_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


@dataclasses.dataclass(frozen=True)
class Logits:
    """`value` has the output's shape, with the classes on `axis`.

    `activation` is the one that the model itself applies to give the output. An output above
    `threshold` stands for a probability above one half.
    """

    value: ir.Value
    axis: int
    activation: Activation | None
    threshold: float


def take_logits(model: ir.Model, output: ir.Value, loss: str | None) -> Logits:
    """Returns the logits of an output for "cross_entropy" or "binary_cross_entropy".

    A `loss` of None takes off whichever activation there is. Nodes may be added to the model. An
    activation that does not suit the loss stays on, so `fit_activation` must have dealt with it.
    """
    axes = Axes(model)
    found = probabilities_in(axes, output)
    axis = class_axis(axes, output, found)
    if found is None or not _suits(found, loss):
        # One score for each token is a choice among the tokens.
        points = loss == "cross_entropy" and axis == 2 and axes.shape(output)[2:] == (1,)
        return Logits(output, 1 if points else axis, None, 0.0)
    op = Builder(model.graph, Names(model), "train/logits")
    value = found.logits(op) if found.logits else _inverted(op, output, found)
    value.shape = output.shape
    half = math.log(0.5) if found.activation.is_logarithmic else found.scale / 2
    return Logits(value, axis, found.activation, half)


def fit_activation(model: ir.Model, output: ir.Value, loss: str | None, stacklevel: int) -> None:
    """Replaces a final sigmoid by a softmax, or the reverse, if the loss trains the other one.

    The written model then gives the probabilities that were trained.
    """
    if loss not in _EXCLUSIVE:
        return
    axes = Axes(model)
    found = probabilities_in(axes, output)
    if found is None or _suits(found, loss):
        return
    axis, rank = class_axis(axes, output, found), len(axes.shape(output))
    old, new = _operator(not _EXCLUSIVE[loss]), _operator(_EXCLUSIVE[loss])
    ends = f"output {output.name!r} ends in {old}, but the loss trains a {new}"
    one_unit = rank < 2 or axes.width(output, axis) == 1 or squeezed_unit(axes, output, found)
    if found.logits is None or found.activation.is_logarithmic or one_unit:
        (fitting,) = set(_EXCLUSIVE) - {loss}
        raise InputError(f"{ends}; use {fitting}")
    warnings.warn(f"{ends}, which takes its place", TrainingWarning, stacklevel=stacklevel + 1)

    op = Builder(model.graph, Names(model), "head")
    result = op.cast(found.logits(op), output.dtype or FLOAT32)
    if not _EXCLUSIVE[loss]:
        result = op(new, result)
    elif standard_opset(model) >= _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS:
        result = op(new, result, axis=axis)
    else:
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        result = op.transpose(op(new, op.transpose(result, swap), axis=rank - 1), swap)
    if found.scale != 1:
        op.float_type = output.dtype or FLOAT32
        result = op("Mul", result, found.scale)
    hand_over(output, result)
    discard(output.producer())
    model.graph.sort()
    infer_shapes(model)


def suits_loss(model: ir.Model, output: str, loss: str | None) -> bool:
    """Whether an output ends in no activation, or in the one that the loss trains."""
    found = probabilities_in(Axes(model), choose_output(model, output))
    return found is None or _suits(found, loss)


def _operator(exclusive: bool) -> str:
    return "Softmax" if exclusive else "Sigmoid"


def _suits(found: Probabilities, loss: str | None) -> bool:
    return _EXCLUSIVE.get(loss or "") in (None, found.activation.is_exclusive)


def _inverted(op: Builder, output: ir.Value, found: Probabilities) -> ir.Value:
    """Computes logits from the probabilities themselves, which is exact until they saturate."""
    y = op.cast(output)
    if found.activation is Activation.LOG_SOFTMAX:
        return y
    p = op("Exp", y) if found.activation.is_logarithmic else op("Div", y, found.scale)
    logits = op("Log", op("Max", p, _LEAST_PROBABILITY))
    if not found.activation.is_exclusive:
        logits = op("Sub", logits, op("Log", op("Max", op("Sub", 1.0, p), _LEAST_PROBABILITY)))
    logits.dtype = FLOAT32
    return logits
