"""Rematerialization: t = x - mean; f(t); g(t) → f(x - mean); g(x - mean).

To read x and a few means costs no more than to read t, and t is then never written. This holds for
any cheap step with one operand that is broadcast.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import has_one_use, operands, set_input
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.shapes import is_single
from ortgrad.opset.core.table import operator_of
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pointwise.operators import REDUCE

_MOST_COPIES = 8


class Rematerialization(Pass):
    def order(self) -> list[ir.Node]:
        """Goes backwards, because each copy is one more user of the step before it."""
        return list(reversed(self.editor.graph))

    def matches(self, node: ir.Node) -> bool:
        match node.op_type:
            case "Add" | "Sub" | "Mul" | "Div" if node.domain == STEP:
                return not has_one_use(node.outputs[0]) and self._broadcasts(node)
        return False

    def rewrite(self, node: ir.Node) -> None:
        y = node.outputs[0]
        users = y.consumers()
        decline_if(len(users) > _MOST_COPIES, f"it has more than {_MOST_COPIES} users")
        fusable = all(user.domain == STEP or operator_of(user) is REDUCE for user in users)
        decline_if(not fusable, "one of its users needs it stored")
        for user in users[1:]:
            copy = self.editor.builder(node).step(node.op_type, *operands(node), dtype=y.dtype)
            for index in [index for index, value in enumerate(user.inputs) if value is y]:
                set_input(user, index, copy)

    def _broadcasts(self, node: ir.Node) -> bool:
        full = self.editor.shape(node.outputs[0]) or ()
        return any(
            (shape := self.editor.shape(value)) is not None
            and not is_single(shape)
            and sum(size != 1 for size in shape) < sum(size != 1 for size in full)
            for value in operands(node)
        )
