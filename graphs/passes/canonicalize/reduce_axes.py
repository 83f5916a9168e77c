"""Gives constant axes to a Reduce that sums down to a shape, as a broadcast's gradient does.

Reduce(x, to the shape s) → Reshape(Reduce(x, along the axes where s is 1 and x is not), s)

With no such axis the Reduce disappears, and the steps on both its sides can fuse.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand, optional
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.steps import SHAPE_PORT
from ortgrad.opset.core.builder import is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.operators import REDUCE, add_reduce
from ortgrad.opset.pointwise.program import Program


class ReduceAxesResolution(Pass):
    def matches(self, node: ir.Node) -> bool:
        return optional(node, SHAPE_PORT) is not None and operator_of(node) is REDUCE

    def rewrite(self, node: ir.Node) -> None:
        x, attributes = operand(node, 0), attributes_of(node)
        plain = Program.of(attributes) == Program.identity() and not any(node.inputs[1:SHAPE_PORT])
        decline_if(not plain, "it has a program")
        full, target = self.editor.shape(x), self.editor.shape(node.outputs[0])
        if full is None or target is None:
            raise Declined("a rank is unknown")
        padded = (1,) * (len(full) - len(target)) + target
        axes = [axis for axis, size in enumerate(full) if size != padded[axis]]
        decline_if(any(padded[axis] != 1 for axis in axes), "only a run tells which axes broadcast")
        keeps = len(full) == len(target)
        decline_if(not keeps and not is_spellable(target), "no constant can ask for its shape")
        op, kind = self.editor.builder(node), attributes.get("kind", "sum")
        y = add_reduce(op, kind, x, axes, int(keeps)) if axes else op.step("Cast", x, dtype=FLOAT32)
        self.editor.replace(node, op.reshape(y, target))
