"""Activation fusion: Pointwise(Conv(x)) → Conv(x, activation=program).

The program may read nothing but the convolution's result, as SiLU, HardSwish and GELU do. It then
runs on each tile while that is in the cache, and every rounding stays where it was.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import has_one_use, operand, operands, set_attributes
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fused_forms import fused_form, make_fused
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.activation import ACTIVATION
from ortgrad.opset.pointwise.operators import POINTWISE
from ortgrad.opset.pointwise.program import Program


class ActivationFusion(Pass):
    def matches(self, node: ir.Node) -> bool:
        if operator_of(node) is not POINTWISE:
            return False
        operator = fused_form(operand(node, 0).producer())
        return operator is not None and ACTIVATION in operator.attributes

    def rewrite(self, node: ir.Node) -> None:
        y, program = operand(node, 0), Program.of(attributes_of(node))
        conv = y.producer()
        assert conv is not None
        decline_if(len(operands(node)) > 1, "it has other inputs")
        decline_if(program.results != (len(program.steps) - 1,), "it has other results")
        decline_if(not has_one_use(y), "the convolution's result has other uses")
        decline_if(y.dtype != node.outputs[0].dtype, "the types differ")
        decline_if(ACTIVATION.name in conv.attributes, "the convolution has an activation")
        make_fused(conv)
        set_attributes(conv, activation=program.attributes()["steps"])
        self.editor.absorb(conv, node)
