"""Writes instance and layer normalisation as two reductions and a program."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.graphs.mapping.rule import Source, decline_if
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.shapes import broadcast


def _normalized(
    op: Emitter, source: Source, axes: Sequence[int], parameters: list[ir.Value]
) -> ir.Value:
    x, (scale, *bias) = source.input(0), parameters
    deviation = op.step("Sub", x, op.reduce("mean", x, axes, 1))
    variance = op.reduce("mean", op.step("Mul", deviation, deviation), axes, 1)
    spread = op.step("Sqrt", op.step("Add", variance, source.attributes.get("epsilon", 1e-5)))
    y = op.step("Mul", deviation, op.step("Reciprocal", spread))
    y = op.step("Mul", y, scale)
    return op.step("Add", y, *bias) if bias else y


def _instance(op: Emitter, source: Source) -> ir.Value:
    x, *parameters = inputs = operands(source.node)
    decline_if(any(value.dtype != FLOAT32 for value in inputs), "not float32")
    shape = op.editor.shape(x) or ()
    fits = shape[2:] and all(op.editor.shape(value) == shape[1:2] for value in parameters)
    decline_if(not fits or shape[1] == 0, "the shapes may not fit")
    column = (shape[1], *[1] * len(shape[2:]))
    return _normalized(
        op, source, range(2, len(shape)), [op.reshape(value, column) for value in parameters]
    )


def _layer(op: Emitter, source: Source) -> ir.Value:
    x, *parameters = inputs = operands(source.node)
    decline_if(any(value.dtype != FLOAT32 for value in inputs), "not float32")
    decline_if(any(value.uses() for value in source.node.outputs[1:]), "its statistics are used")
    shape, axis = op.editor.shape(x) or (), source.attributes.get("axis", -1)
    fits = broadcast(map(op.editor.shape, inputs)) == shape
    decline_if(not fits or not -len(shape) <= axis < len(shape), "the shapes may not fit")
    return _normalized(op, source, range(axis % len(shape), len(shape)), parameters)


RULES: dict[str, Callable[[Emitter, Source], ir.Value]] = {
    "InstanceNormalization": _instance,
    "LayerNormalization": _layer,
}
