"""Writes a program as standard ONNX."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.pointwise.operations import OPERATIONS
from ortgrad.opset.pointwise.program import Program, Step

_BOOL = ir.DataType.BOOL


def lower_program(
    op: Builder, program: Program, inputs: Mapping[int, ir.Value], scalars: ir.Value | None
) -> list[ir.Value]:
    """Emits a program, and returns its results in float32 and in the broadcast shape."""
    values: list[ir.Value] = []
    sources: list[set[ir.Value]] = []
    for step in program.steps:
        if step.op == "Input":
            values.append(inputs[step.literal])
            sources.append({values[-1]})
        else:
            values.append(_emit(op, step, [values[place] for place in step.operands], scalars))
            sources.append({source for place in step.operands for source in sources[place]})
    return [
        _broadcast(op, op.cast(values[place]), sources[place], list(inputs.values()))
        for place in program.results
    ]


def _emit(
    op: Builder, step: Step, operands: Sequence[ir.Value], scalars: ir.Value | None
) -> ir.Value:
    if not step.operands:
        result = (
            op("Gather", scalars, step.literal) if step.op == "Scalar" else op.value(step.value)
        )
        result.dtype = FLOAT32
        return result
    operation = OPERATIONS[step.op]
    typed = [
        op.cast(value, _BOOL if index < operation.conditions else FLOAT32)
        for index, value in enumerate(operands)
    ]
    if operation.rounds_to != FLOAT32:
        return op.cast(op.cast(typed[0], operation.rounds_to))
    if step.op == "Sigmoid":  # ORT's own loses all relative accuracy towards zero.
        result = 1.0 / (op("Exp", op("Neg", *typed)) + 1.0)
    elif step.op == "Reciprocal":  # ORT's own is an approximation on some CPUs.
        result = op("Div", 1.0, *typed)
    else:
        result = op(step.op, *typed)
    result.dtype = _BOOL if operation.is_test else FLOAT32
    return result


def _broadcast(
    op: Builder, value: ir.Value, sources: set[ir.Value], inputs: Sequence[ir.Value]
) -> ir.Value:
    """Expand to the inputs that the value does not depend on."""
    covered = {(), *map(shape_of, sources)}
    for other in inputs:
        shape = shape_of(other)
        if other not in sources and (shape is None or None in shape or shape not in covered):
            value = op("Expand", value, op("Shape", other))
            covered.add(shape)
    return value
