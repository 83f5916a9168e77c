"""Identity elimination: f(x) → x where f changes nothing, and f(g(x)) → h(x) for two views.

Cast(x) to its own type, Expand(x) to its own shape, Concat(x), Sum(x), Dropout(x) in inference → x
Pad(x) by zeros, and a Slice of everything → x
CastLike(x, y) → Cast(x)
Transpose(Aᵀ·B) → Bᵀ·A, which is the gradient of a weight that the model transposes
Transpose(Transpose(x)) → Transpose(x), or x
Reshape(Reshape(x)), and a Transpose that moves only axes of size 1 → Reshape(x), or x
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    constant,
    has_one_use,
    is_constant,
    is_standard,
    is_used,
    operand,
    operands,
    optional,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.builder import is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.shapes import element_count, moves_nothing
from ortgrad.opset.core.table import attributes_of, has_trait
from ortgrad.opset.core.traits import Trait


class IdentityElimination(Pass):
    def matches(self, node: ir.Node) -> bool:
        if node.domain != "":
            return False
        editor, y = self.editor, node.outputs[0]
        match node.op_type:
            case "Concat" | "Identity" | "Sum":
                return len(node.inputs) == 1
            case "Cast":
                return y.dtype is not None and operand(node, 0).dtype == y.dtype
            case "CastLike":
                return y.dtype is not None
            case "Dropout":
                return optional(node, 2) is None or editor.number(node.inputs[2]) == 0
            case "Expand":
                return editor.same_shape(y, operand(node, 0))
            case "Pad":
                pads = constant(optional(node, 1))
                return (
                    pads is not None and not pads.any() and editor.same_shape(y, operand(node, 0))
                )
            case "Slice":
                steps = optional(node, 4)
                forward = steps is None or (
                    (each := constant(steps)) is not None and (each > 0).all()
                )
                return bool(forward) and editor.same_shape(y, operand(node, 0))
            case "Transpose":
                x, order = operand(node, 0), permutation(editor, node)
                return order is not None and (
                    is_standard(x.producer(), "Transpose")
                    or (order == [1, 0] and _is_weight_gradient(x))
                    or moves_nothing(editor.shape(x) or (), order)
                )
        return has_trait(node, Trait.RESHAPES) and not self._is_simplest_reshape(node)

    def rewrite(self, node: ir.Node) -> None:
        x, y = operand(node, 0), node.outputs[0]
        decline_if(any(map(is_used, node.outputs[1:])), "its mask is used")
        if node.op_type == "CastLike" and y.dtype is not None and x.dtype != y.dtype:
            x = self.editor.builder(node)("Cast", x, to=int(y.dtype), **attributes_of(node))
        elif node.op_type == "Transpose":
            x = self._transposed(node)
        elif node.op_type != "Identity" and has_trait(node, Trait.RESHAPES):
            x = self._reshaped(node)
        self.editor.replace(node, x)

    def _is_simplest_reshape(self, node: ir.Node) -> bool:
        x, *settings = operands(node)
        return (
            not has_trait(x.producer(), Trait.RESHAPES)
            and all(map(is_constant, settings))
            and not self.editor.same_shape(x, node.outputs[0])
        )

    def _reshaped(self, node: ir.Node) -> ir.Value:
        x, shape = operand(node, 0), self.editor.shape(node.outputs[0])
        source = x.producer()
        root = operand(source, 0) if source and has_trait(source, Trait.RESHAPES) else x
        before = self.editor.shape(root)
        if shape is None or before is None or element_count(shape) != element_count(before):
            raise Declined("the two shapes are not proved to hold as many elements")
        if shape == before:
            return root
        decline_if(not is_spellable(shape), "no constant can ask for its shape")
        decline_if(x in self.editor.on_host, "it is arithmetic on shapes")
        return self.editor.builder(node).reshape(root, shape)

    def _transposed(self, node: ir.Node) -> ir.Value:
        source = operand(node, 0).producer()
        turns = permutation(self.editor, node) == [1, 0]
        if source and turns and _is_weight_gradient(operand(node, 0)):
            op = self.editor.builder(node, source)
            return op("Gemm", *operands(source)[::-1], **attributes_of(source))
        if source is None or not is_standard(source, "Transpose"):
            return self._reshaped(node)
        first, second = permutation(self.editor, source), permutation(self.editor, node)
        if first is None or second is None:
            raise Declined("the order of the Transpose before it is unknown")
        both, root = [first[axis] for axis in second], operand(source, 0)
        return (
            root
            if both == sorted(both)
            else self.editor.builder(node)("Transpose", root, perm=both)
        )


def _is_weight_gradient(value: ir.Value) -> bool:
    """Whether the value is Aᵀ·B, and has one use."""
    node = value.producer()
    if node is None or not is_standard(node, "Gemm") or optional(node, 2) is not None:
        return False
    given = attributes_of(node)
    return bool(given.get("transA")) and not given.get("transB") and has_one_use(value)


def permutation(editor: Editor, transpose: ir.Node) -> list[int] | None:
    """Returns the order of a Transpose's axes, or None if it is unknown or invalid."""
    shape = editor.shape(operand(transpose, 0))
    if shape is None:
        return None
    axes = list(range(len(shape)))
    order = list(transpose.attributes.get_ints("perm") or axes[::-1])
    return order if sorted(order) == axes else None
