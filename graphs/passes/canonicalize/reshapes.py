"""Reshape sinking: f(Reshape(Conv(x)), z) → Reshape(f(Conv(x), Reshape(z))), for steps f.

Transformers change between images and tokens around their layers. Without the Reshape in between,
a bias, a residual and an activation can join the convolution.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import has_one_use, operand, operands
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.fuse.elementwise import connected_steps
from ortgrad.graphs.passes.fused_forms import fused_form
from ortgrad.opset.core.builder import is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.shapes import Shape, element_count, is_single
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.activation import ACTIVATION


class ReshapeSinking(Pass):
    """Matches the last step of each group. Half a group would cost one more pass over memory."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        places = Places(editor.graph)
        groups = (sorted(group, key=places.__getitem__) for group in connected_steps(editor))
        self._groups = {group[-1]: group for group in groups}

    def matches(self, node: ir.Node) -> bool:
        return node in self._groups and _layer_result(self._groups[node]) is not None

    def rewrite(self, node: ir.Node) -> None:
        editor, group = self.editor, self._groups[node]
        y = _layer_result(group)
        assert y is not None
        before, after = editor.shape(y), editor.shape(y.consumers()[0].outputs[0])
        if not (before and after and is_spellable(before) and is_spellable(after)):
            raise Declined("no constant can ask for one of its shapes")
        decline_if(element_count(before) != element_count(after), "the sizes may differ")
        decline_if(any(editor.shape(step.outputs[0]) != after for step in group), "it broadcasts")
        shapes = {
            value: _shape_before(editor.shape(value), before, after)
            for step in group
            for value in operands(step)
        }
        moved = {y.consumers()[0].outputs[0]: y}
        for step in group:
            op = editor.builder(step)
            for value in operands(step):
                moved[value] = moved.get(value) or op.reshape(value, shapes[value])
            inputs = map(moved.__getitem__, operands(step))
            moved[step.outputs[0]] = op.step(step.op_type, *inputs, dtype=step.outputs[0].dtype)
        for step in reversed(group):
            if step.graph is not None:
                editor.replace(step, editor.builder(step).reshape(moved[step.outputs[0]], after))


def _layer_result(group: list[ir.Node]) -> ir.Value | None:
    """Returns the result of a convolution that only the group reads, through a Reshape."""
    for view in (value.producer() for step in group for value in operands(step)):
        if view and has_trait(view, Trait.RESHAPES) and has_one_use(y := operand(view, 0)):
            layer = fused_form(y.producer())
            if layer and ACTIVATION in layer.attributes and set(view.successors()) <= set(group):
                return y
    return None


def _shape_before(shape: Shape | None, before: Shape, after: Shape) -> Shape:
    """Returns the shape that an operand needs in front of the Reshape."""
    if shape == after:
        return before
    if is_single(shape):
        return ()
    by_channel = shape and is_single(shape[:-1]) and shape[-1] == before[-1] == after[-1]
    decline_if(not by_channel, "an operand varies along the reshaped axes")
    return before[-1:]
