"""The built-in losses. Each is a mean, and comes with its gradient in closed form.

They use only pointwise operators and reductions over fixed axes, so they fuse on any device.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.training.build.writer import StepWriter, total
from ortgrad.graphs.training.head.activation import Activation
from ortgrad.graphs.training.head.logits import take_logits
from ortgrad.graphs.training.run.targets import Contract, Labels, TensorInfo
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.shapes import Shape, shape_of, show

_REGRESSIONS = ("mse", "l1")
LOSSES = ("cross_entropy", "binary_cross_entropy", "dice", "dice_cross_entropy", *_REGRESSIONS)
# This is added to both sides of Dice's ratio, so that a class that is rightly absent scores 1.
_DICE_SMOOTHING = 1.0

# A loss, and its gradient with respect to the logits, given the factor on that gradient.
_Term = tuple[ir.Value, ir.Value]
_Scale = ir.Value | float


@dataclasses.dataclass(frozen=True)
class Objective:
    """`seeds` are the gradients of the scaled loss, from which the backward pass starts."""

    loss: ir.Value
    seeds: Mapping[ir.Value, ir.Value]
    contract: Contract


def target_input(name: str) -> str:
    return "train/target" if name == "target" else f"train/target/{name}"


class BuiltinLoss:
    """Making one takes the loss's own activation off the end of the model, if it is there.

    With `soft`, a loss over classes takes probabilities in place of labels.
    """

    def __init__(self, model: ir.Model, settings: Settings, output: ir.Value, soft: bool) -> None:
        assert isinstance(settings.loss, str)
        self._kind, self._name, self._settings = settings.loss, settings.output, settings
        if (shape := shape_of(output)) is None:
            raise InputError(f"the rank of output {self._name!r} is unknown; declare its shape")
        self._shape, self._soft = shape, soft
        self._has = f"output {self._name!r} has shape {show(shape)}"
        self._has_dice, self._has_entropy = "dice" in self._kind, "entropy" in self._kind
        takes = f"{self._kind} takes no"
        require(self._has_entropy or not settings.label_smoothing, f"{takes} label_smoothing")

        self._write: Callable[[StepWriter, Builder, ir.Value, _Scale], tuple[_Term, Contract]]
        if self._kind in _REGRESSIONS:
            require(settings.class_weights is None, f"{takes} class_weights")
            self._write, self.predictions = self._regression, {self._name: output}
            return
        logits = take_logits(model, output, None if self._has_dice else self._kind)
        known = settings.finds_class_axis or logits.activation is not None
        self._axis, self._threshold = logits.axis if known else 1, logits.threshold
        self.predictions = {self._name: logits.value}
        one_class = shape[self._axis : self._axis + 1] == (1,)
        binary = self._has_dice and (one_class or logits.activation is Activation.SIGMOID)
        binary = binary or self._kind == "binary_cross_entropy"
        self._write = self._binary if binary else self._categorical
        if self._has_dice:
            needs = f"{self._kind} needs axes for the example, the class and the position"
            require(len(shape) > 2 and self._axis > 0, f"{needs}, but {self._has}")

    def write(self, writer: StepWriter, op: Builder, scale: _Scale) -> Objective:
        prediction = self.predictions[self._name]
        (loss, gradient), contract = self._write(writer, op, op.cast(prediction), scale)
        gradient.type, gradient.shape = ir.TensorType(FLOAT32), prediction.shape
        assert prediction.dtype is not None
        return Objective(loss, {prediction: op.cast(gradient, prediction.dtype)}, contract)

    def _regression(
        self, writer: StepWriter, op: Builder, y: ir.Value, scale: _Scale
    ) -> tuple[_Term, Contract]:
        target = writer.add_input(target_input("target"), self._shape)
        error, count = y - target, _count(op, target)
        if self._kind == "mse":
            terms, slope = error * error, error + error
        else:
            terms, slope = op("Abs", error), op("Sign", error)
        loss = total(op, terms, len(self._shape)) / count
        return (loss, slope * (scale / count)), self._contract_of_floats(None)

    def _binary(
        self, writer: StepWriter, op: Builder, z: ir.Value, scale: _Scale
    ) -> tuple[_Term, Contract]:
        """Each logit has a sigmoid of its own, and a target from 0 to 1."""
        target = writer.add_input(target_input("target"), self._shape)
        p, terms = op("Sigmoid", z), []
        if self._has_entropy:
            terms.append(self._binary_cross_entropy(op, z, p, target, scale))
        if self._has_dice:
            require(
                self._has_entropy or self._weights() is None, "binary dice has no class_weights"
            )
            sizes = op("Gather", op("Shape", target), [0, self._axis])
            share = 1.0 / op.cast(op("ReduceProd", sizes, keepdims=0))
            loss, slope = self._dice(op, p, target, share, scale)
            terms.append((loss, slope * p * (1.0 - p)))
        return _sum(terms), self._contract_of_floats(self._threshold)

    def _binary_cross_entropy(
        self, op: Builder, z: ir.Value, p: ir.Value, target: ir.Value, scale: _Scale
    ) -> _Term:
        """Weighs each element's two terms, -log(p) and -log(1 - p), by `yes` and `no`."""
        count, smoothing = _count(op, target), self._settings.label_smoothing
        yes = target * (1 - smoothing) + smoothing / 2 if smoothing else target
        tail = op("Log", op("Exp", -op("Abs", z)) + 1.0)  # No Exp can overflow.
        if (weights := self._weights()) is None:
            terms, slope = op("Max", z, 0.0) - z * yes + tail, p - yes
        else:
            classes = self._shape[self._axis] if len(self._shape) > 1 else 1
            of_both = (classes, len(weights)) == (1, 2)
            negative, positive = weights.ravel() if of_both else (1, weights)
            self._require_count(np.size(positive), classes)
            no, yes = (1.0 - yes) * float(negative), yes * op.value(positive)
            both = yes + no
            terms, slope = both * (op("Max", z, 0.0) + tail) - z * yes, both * p - yes
        return total(op, terms, len(self._shape)) / count, slope * (scale / count)

    def _categorical(
        self, writer: StepWriter, op: Builder, z: ir.Value, scale: _Scale
    ) -> tuple[_Term, Contract]:
        """The logits share a softmax along the class axis."""
        axis, rank, classes = self._axis, len(self._shape), self._class_count()
        ignored, weights = self._settings.ignore_index, self._weights()
        if weights is not None:
            self._require_count(len(weights), classes)
        if self._soft:
            target = writer.add_input(target_input("target"), self._shape)
            counted = op("Greater", op("ReduceSum", target, [axis]), 0.0)
        else:
            shape = _without(self._shape, axis)
            labels = writer.add_input(target_input("target"), shape, ir.DataType.INT64)
            label = op.cast(op("Unsqueeze", labels, [axis]))
            ramp = self._along_classes(np.arange(classes))
            counted = op("Not", op("Equal", label, float(ignored)))
            target = op.cast(op("And", op("Equal", label, ramp), counted))
        # As in PyTorch, a label counts with its class's weight, and a soft label counts once.
        mass = op.cast(counted)
        if weights is not None and not self._soft:
            mass = op("ReduceSum", target * op.value(weights), [axis])
        count = total(op, mass, rank)  # If that is 0, the loss is 0/0, and the step is skipped.
        if not self._settings.is_fused:
            # This may be a part of a batch, so the host decides. It gets the sum in place of 0/0.
            count = op("Where", op("Greater", count, 0.0), count, 1.0)

        shifted = z - op("ReduceMax", z, [axis])
        log_p = shifted - op("Log", op("ReduceSum", op("Exp", shifted), [axis]))
        p, terms = op("Where", counted, op("Exp", log_p), 0.0), []
        if self._has_entropy:
            wanted, smoothing = target, self._settings.label_smoothing
            if smoothing:
                wanted = op("Where", counted, wanted * (1 - smoothing) + smoothing / classes, 0.0)
            if weights is not None:
                wanted = wanted * op.value(weights)
            # A logit of -inf is no fault where nothing is wanted of its class.
            losses = op("Where", op("Greater", wanted, 0.0), -log_p * wanted, 0.0)
            sums_to_one = weights is None and not self._soft
            slope = (p if sums_to_one else p * op("ReduceSum", wanted, [axis])) - wanted
            terms.append((total(op, losses, rank) / count, slope * (scale / count)))
        if self._has_dice:
            by_class = 1 / classes if weights is None else op.value(weights / weights.sum())
            share = op("ReduceSum", mass, list(range(1, rank))) / count * by_class
            loss, slope = self._dice(op, p, target, share, scale)
            terms.append((loss, p * (slope - op("ReduceSum", p * slope, [axis]))))

        info = TensorInfo("target", np.dtype(np.int64), _without(self._named_shape(), axis))
        known = Labels(classes, ignored, axis, self._settings.class_weights)
        return _sum(terms), Contract({self._name: self._named_shape()}, (info,), known)

    def _dice(
        self, op: Builder, p: ir.Value, target: ir.Value, share: ir.Value, scale: _Scale
    ) -> _Term:
        """Returns the sum of `share` · (1 - Dice) over examples and classes, and its slope in p.

        Each example has a Dice of its own, so the loss does not depend on how a batch is split.
        """
        rank = len(self._shape)
        positions = [axis for axis in range(1, rank) if axis != self._axis]
        sizes = op("ReduceSum", p + target, positions) + _DICE_SMOOTHING
        dice = (op("ReduceSum", p * target, positions) * 2.0 + _DICE_SMOOTHING) / sizes
        slope = (dice - target * 2.0) * (share * scale / sizes)
        return total(op, (1.0 - dice) * share, rank), slope

    def _weights(self) -> Array | None:
        given = self._settings.class_weights
        return None if given is None else self._along_classes(np.array(given))

    def _along_classes(self, values: Array) -> Array:
        return values.astype(np.float32).reshape(-1, *[1] * (len(self._shape) - self._axis - 1))

    def _require_count(self, weights: int, classes: object) -> None:
        require(weights == classes, f"class_weights has {weights} numbers, but {self._has}")

    def _class_count(self) -> int:
        classes = self._shape[self._axis] if len(self._shape) >= 2 else None
        if not isinstance(classes, int):
            needs = f"{self._kind} needs a known number of classes on axis {self._axis}"
            raise InputError(f"{needs}, but {self._has}")
        require(classes > 1, f"{self._has}, which is one class; use binary_cross_entropy")
        return classes

    def _contract_of_floats(self, threshold: float | None) -> Contract:
        info = TensorInfo("target", np.dtype(np.float32), self._named_shape())
        return Contract({self._name: info.shape}, (info,), threshold=threshold, by_element=True)

    def _named_shape(self) -> Shape:
        """Every axis gets a name of its own, since a file may give two sizes one name."""
        return tuple(
            size if isinstance(size, int) else f"axis {axis}"
            for axis, size in enumerate(self._shape)
        )


def _count(op: Builder, target: ir.Value) -> ir.Value:
    return op.cast(op("ReduceProd", op("Shape", target), keepdims=0))


def _sum(terms: list[_Term]) -> _Term:
    loss, gradient = (functools.reduce(operator.add, each) for each in zip(*terms, strict=True))
    return loss, gradient


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
