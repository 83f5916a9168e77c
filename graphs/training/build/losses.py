"""The built-in losses. Each is a mean, and comes with its gradient in closed form.

They use only pointwise operators and reductions over fixed axes, so they fuse on any device.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.training.build.writer import StepWriter
from ortgrad.graphs.training.head.logits import take_logits
from ortgrad.graphs.training.run.targets import Contract, Labels, TensorInfo
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import Shape, shape_of, show


@dataclasses.dataclass(frozen=True)
class Objective:
    """`seeds` are the gradients of the scaled loss, from which the backward pass starts."""

    loss: ir.Value
    seeds: Mapping[ir.Value, ir.Value]
    contract: Contract


def target_input(name: str) -> str:
    return "train/target" if name == "target" else f"train/target/{name}"


def _squared_error(op: Builder, y: ir.Value, target: ir.Value) -> tuple[ir.Value, ir.Value]:
    error = y - target
    return error * error, error + error


def _absolute_error(op: Builder, y: ir.Value, target: ir.Value) -> tuple[ir.Value, ir.Value]:
    error = y - target
    return op("Abs", error), op("Sign", error)


def _binary_cross_entropy(op: Builder, z: ir.Value, target: ir.Value) -> tuple[ir.Value, ir.Value]:
    tail = op("Log", op("Exp", -op("Abs", z)) + 1.0)  # No Exp can overflow.
    terms = op("Max", z, 0.0) - z * target + tail
    return terms, op("Sigmoid", z) - target


# Each gives the loss of every element, and its slope.
_ELEMENTWISE: dict[str, Callable[[Builder, ir.Value, ir.Value], tuple[ir.Value, ir.Value]]] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": _squared_error,
    "l1": _absolute_error,
}
LOSSES = ("cross_entropy", *_ELEMENTWISE)
_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy")


class BuiltinLoss:
    """Making one takes the loss's own activation off the end of the model, if it is there."""

    def __init__(
        self, model: ir.Model, kind: str, name: str, output: ir.Value, ignored: int
    ) -> None:
        shape = shape_of(output)
        if shape is None:
            raise InputError(f"the rank of output {name!r} is unknown; declare its shape")
        self._kind, self._name, self._shape, self._ignored = kind, name, shape, ignored
        self._class_axis, self._threshold = 1, 0.0
        if kind in _TAKE_LOGITS:
            logits = take_logits(model, output, kind)
            output, self._class_axis, self._threshold = logits.value, logits.axis, logits.threshold
        self.predictions = {name: output}

    def write(self, writer: StepWriter, op: Builder, scale: ir.Value | float) -> Objective:
        prediction = self.predictions[self._name]
        write = self._elementwise if self._kind in _ELEMENTWISE else self._cross_entropy
        loss, gradient, contract = write(writer, op, op.cast(prediction), scale)
        gradient.type, gradient.shape = ir.TensorType(FLOAT32), prediction.shape
        assert prediction.dtype is not None
        return Objective(loss, {prediction: op.cast(gradient, prediction.dtype)}, contract)

    def _elementwise(
        self, writer: StepWriter, op: Builder, y: ir.Value, scale: ir.Value | float
    ) -> tuple[ir.Value, ir.Value, Contract]:
        target = writer.add_input(target_input("target"), self._shape)
        terms, slope = _ELEMENTWISE[self._kind](op, y, target)
        count = op.cast(op("ReduceProd", op("Shape", target), keepdims=0))
        loss = total(op, terms, len(self._shape)) / count
        info = TensorInfo("target", np.dtype(np.float32), self._named_shape())
        threshold = self._threshold if self._kind == "binary_cross_entropy" else None
        contract = Contract({self._name: info.shape}, (info,), threshold=threshold)
        return loss, slope * (scale / count), contract

    def _cross_entropy(
        self, writer: StepWriter, op: Builder, z: ir.Value, scale: ir.Value | float
    ) -> tuple[ir.Value, ir.Value, Contract]:
        axis, rank, classes = self._class_axis, len(self._shape), self._class_count()
        labels = writer.add_input(
            target_input("target"), _without(self._shape, axis), ir.DataType.INT64
        )
        label = op.cast(op("Unsqueeze", labels, [axis]))
        ramp = np.arange(classes, dtype=np.float32).reshape(-1, *[1] * (rank - axis - 1))
        counted = op("Not", op("Equal", label, float(self._ignored)))
        chosen = op("And", op("Equal", label, ramp), counted)
        count = total(op, op.cast(counted), rank)

        shifted = z - op("ReduceMax", z, [axis])
        log_p = shifted - op("Log", op("ReduceSum", op("Exp", shifted), [axis]))
        # With every label ignored this is 0/0, and so the step is skipped.
        loss = total(op, op("Where", chosen, -log_p, 0.0), rank) / count
        slope = op("Exp", log_p) - op.cast(chosen)
        gradient = op("Where", counted, slope * (scale / count), 0.0)

        info = TensorInfo("target", np.dtype(np.int64), _without(self._named_shape(), axis))
        shapes = {self._name: self._named_shape()}
        return loss, gradient, Contract(shapes, (info,), Labels(classes, self._ignored, axis))

    def _class_count(self) -> int:
        has = f"output {self._name!r} has shape {show(self._shape)}"
        classes = self._shape[self._class_axis] if len(self._shape) >= 2 else None
        if not isinstance(classes, int):
            raise InputError(f"cross_entropy needs a known number of classes on axis 1, but {has}")
        require(classes > 1, f"{has}, which is one class; use binary_cross_entropy")
        return classes

    def _named_shape(self) -> Shape:
        """Every axis gets a name of its own, since a file may give two sizes one name."""
        return tuple(
            size if isinstance(size, int) else f"axis {axis}"
            for axis, size in enumerate(self._shape)
        )


def total(op: Builder, value: ir.Value, rank: int) -> ir.Value:
    return op("ReduceSum", value, list(range(rank)), keepdims=0) if rank else value


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
