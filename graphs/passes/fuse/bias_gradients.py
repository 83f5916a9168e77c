"""Bias gradient fusion: ConvWgrad(dy, x), ReduceSum(dy) → dW, dB = ConvWgrad(dy, x).

A linear layer's bias is an Add of its own, so its gradient is a sum of its own. The weight gradient
can take that sum while it has dy in the cache. Scheduling must follow, to restore the nodes' order.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_used, operand, operands
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import add_origins
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.fused_forms import add_output, fused_form
from ortgrad.opset.conv.fused import FUSED_CONV_WGRAD
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operators import REDUCE
from ortgrad.opset.pointwise.program import Program


class BiasGradientFusion(Pass):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)
        # The channels-last weight gradients that have no dB, by what their dY is a view of.
        self._convs = {
            _before_views(operand(node, 0)): node
            for node in editor.graph
            if fused_form(node) is FUSED_CONV_WGRAD and node.attributes.get_int("channels_last")
            if not any(map(is_used, node.outputs[1:]))
        }

    def matches(self, node: ir.Node) -> bool:
        if operator_of(node) is not REDUCE or len(operands(node)) != 1 or not node.inputs[0]:
            return False
        return _before_views(operand(node, 0)) in self._convs

    def rewrite(self, node: ir.Node) -> None:
        editor, dy, total = self.editor, operand(node, 0), node.outputs[0]
        attributes, shape, conv = (
            attributes_of(node),
            editor.shape(dy),
            self._convs[_before_views(dy)],
        )
        plain = Program.of(attributes).steps == Program.identity().steps and total.dtype == FLOAT32
        decline_if(not plain or attributes.get("kind", "sum") != "sum", "it is no plain sum")
        if not shape or editor.shape(total) != shape[-1:]:
            raise Declined("it does not keep only the channels")
        axes = sorted(axis % len(shape) for axis in attributes.get("axes", ()))
        decline_if(axes != list(range(len(shape) - 1)), "it does not keep only the channels")
        channels = (editor.shape(operand(conv, 0)) or ())[-1:]
        decline_if(channels != shape[-1:], "the weight gradient has other channels")
        others = (_before_views(value).producer() for value in operands(conv)[1:])
        ready = all(self._places[each] < self._places[node] for each in others if each)
        decline_if(not ready, "the weight gradient may depend on it")
        del self._convs[_before_views(dy)]
        add_origins(conv, [node])
        editor.replace(node, add_output(editor, conv, "dB", editor.known[total]))


def _before_views(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and has_trait(node, Trait.RESHAPES):
        value = operand(node, 0)
    return value
