"""The activation of a fused operator: a program that runs on its rounded result.

The attribute holds the program's steps. They read the result as X0, and otherwise only constants.
The last step is the new result.
"""

import dataclasses

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import FLOAT32, Array, rounding_error
from ortgrad.opset.core.operator import Attribute, Attributes, Operands, Operator
from ortgrad.opset.core.shapes import Shape, ValueInfo
from ortgrad.opset.pointwise.lowering import lower_program
from ortgrad.opset.pointwise.program import Program
from ortgrad.opset.pointwise.reference import run, run_bounded

ACTIVATION = Attribute("activation", ir.AttributeType.INTS, least=0)


def activation_of(attributes: Attributes) -> Program | None:
    if not (steps := attributes.get(ACTIVATION.name)):
        return None
    program = Program.of({"steps": steps, "results": (0,), "types": (FLOAT32,)})
    alone = program.reads("Input") <= {0} and not program.reads("Scalar")
    require(alone, "an activation reads only X0 and constants")
    return dataclasses.replace(program, results=(len(program.steps) - 1,))


def with_activation(base: Operator) -> Operator:
    """Returns `base` with an optional activation on its first output."""

    def shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
        activation_of(node.attributes)
        return list(base.shape_rule(node))

    def reference(node: Operands[Array]) -> list[Array]:
        y, *others = base.reference_rule(node)
        if program := activation_of(node.attributes):
            (y,) = run(program, {0: y}, None)
        return [y, *others]

    def errors(node: Operands[Array]) -> list[Array]:
        """Carries the error of the result, and that of its rounding, through the program."""
        error, *others = base.error_rule(node)
        if program := activation_of(node.attributes):
            y = base.reference_rule(node)[0]
            error = error + rounding_error(abs(y) + error, node[base.inputs[0].name].dtype)
            error = run_bounded(program, {0: y}, None, {0: error})[0].error
        return [error, *others]

    def lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
        y, *others = base.lowering_rule(op, node)
        if program := activation_of(node.attributes):
            y.dtype = FLOAT32
            (y,) = lower_program(op, program, {0: y}, None)
        return [y, *others]

    return dataclasses.replace(
        base,
        attributes=(*base.attributes, ACTIVATION),
        shape_rule=shapes,
        reference_rule=reference,
        error_rule=errors,
        lowering_rule=lower,
    )
