"""Avoids the large tensor that an Expand makes.

Sinking:   f(Expand(x, s), y) → Expand(f(x, y), s), or just f(x, y) if y broadcasts x as far
Widening:  Expand(x) in bf16  → Cast(Expand(Cast(x))), since ORT's CPU has no bf16 Expand
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_standard, operand, operands
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.pointwise.operations import STEP


class ExpandSinking(Pass):
    def matches(self, node: ir.Node) -> bool:
        return node.domain == STEP and bool(_expands(node))

    def rewrite(self, node: ir.Node) -> None:
        editor, inputs, y = self.editor, operands(node), node.outputs[0]
        for index, expand in _expands(node):
            if editor.shape(operand(expand, 0)) is not None:
                inputs[index], op = operand(expand, 0), self.editor.builder(node)
                result = op.step(node.op_type, *inputs, dtype=y.dtype)
                if not editor.same_shape(result, y):
                    result = op("Expand", result, operand(expand, 1))
                editor.replace(node, result)
                return
        raise Declined("the rank before the Expand is unknown")


def _expands(step: ir.Node) -> list[tuple[int, ir.Node]]:
    sources = enumerate(value.producer() for value in operands(step))
    return [(index, node) for index, node in sources if node and is_standard(node, "Expand")]


class ExpandWidening(Pass):
    def matches(self, node: ir.Node) -> bool:
        return is_standard(node, "Expand") and node.outputs[0].dtype == ir.DataType.BFLOAT16

    def rewrite(self, node: ir.Node) -> None:
        op, y = self.editor.builder(node), node.outputs[0]
        full = op("Expand", op.step("Cast", operand(node, 0), dtype=FLOAT32), operand(node, 1))
        self.editor.replace(node, op.step("Cast", full, dtype=y.dtype))
