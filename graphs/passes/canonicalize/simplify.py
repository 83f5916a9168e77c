"""Folds constants, and removes the nodes that change nothing or repeat another."""

import dataclasses
from collections.abc import Callable, Hashable

import onnx_ir as ir

from ortgrad.graphs.ir.folding import can_fold, fold
from ortgrad.graphs.passes.editor import (
    Editor,
    constant,
    is_constant,
    is_deterministic,
    is_standard,
    operand,
    operands,
    optional,
)
from ortgrad.graphs.passes.emitter import Emitter, is_spellable
from ortgrad.opset.shapes import LONGEST_LIST, element_count, moves_nothing
from ortgrad.opset.table import attributes_of, operator_of

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def remove_dead(editor: Editor) -> None:
    for node in list(editor.graph):
        editor.discard(node)


def fold_constants(editor: Editor, node: ir.Node) -> None:
    if node.domain != "" or len(node.outputs) != 1:
        return
    known, result = editor.known[node.outputs[0]], None
    if node.op_type == "Constant":
        if "sparse_value" not in node.attributes:
            _hoist(editor, node)
    elif (short := editor.analysis.constant(node.outputs[0])) is not None:
        result = short
    elif can_fold(node.op_type) and all(map(is_constant, operands(node))):
        result = fold(node.op_type, attributes_of(node), list(map(constant, node.inputs)))
    if result is not None and known.dtype not in (None, ir.DataType.STRING):
        editor.replace(node, editor.add_constant(result))


def _hoist(editor: Editor, node: ir.Node) -> None:
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    if tensor is not None:
        value = editor.add_initializer(tensor, node.outputs[0].name or "")
        editor.replace(node, value)


def remove_identities(editor: Editor, node: ir.Node) -> None:
    if node.domain == "" and node.op_type in _SHORTCUTS:
        value = _SHORTCUTS[node.op_type](editor, node)
        if value is not None:
            editor.replace(node, value)


def _cast(editor: Editor, node: ir.Node) -> ir.Value | None:
    x, dtype = operand(node, 0), node.outputs[0].dtype
    if dtype is None:
        return None
    if node.op_type == "CastLike" and x.dtype != dtype:
        return Emitter(editor, node)("Cast", x, to=int(dtype), **attributes_of(node))
    return x if x.dtype == dtype else None


def _dropout(editor: Editor, node: ir.Node) -> ir.Value | None:
    off = optional(node, 2) is None or editor.number(node.inputs[2]) == 0
    return node.inputs[0] if off and not any(mask.uses() for mask in node.outputs[1:]) else None


def _unless_it_grows(editor: Editor, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if editor.same_shape(node.outputs[0], operand(node, 0)) else None


def _only_input(editor: Editor, node: ir.Node) -> ir.Value | None:
    return node.inputs[0] if len(node.inputs) == 1 else None


def _reshape(editor: Editor, node: ir.Node) -> ir.Value | None:
    """A chain of changes that leave memory alone becomes one Reshape, or none."""
    x, shape = operand(node, 0), editor.shape(node.outputs[0])
    source = x.producer()
    root = operand(source, 0) if source and is_standard(source, *_RESHAPES) else x
    before = editor.shape(root)
    if shape is None or before is None or element_count(shape) != element_count(before):
        return None
    if shape == before:
        return root
    simplest = (
        root is x and node.op_type != "Transpose" and all(map(is_constant, operands(node)[1:]))
    )
    if simplest or not is_spellable(shape) or x in editor.on_host:
        return None
    return Emitter(editor, node).reshape(root, shape)


def _transpose(editor: Editor, node: ir.Node) -> ir.Value | None:
    x, order = operand(node, 0), permutation(editor, node)
    shape, source = editor.shape(x), x.producer()
    if order is None or shape is None:
        return None
    if source and is_standard(source, "Transpose") and (first := permutation(editor, source)):
        both, root = [first[axis] for axis in order], operand(source, 0)
        return root if both == sorted(both) else Emitter(editor, node)("Transpose", root, perm=both)
    return _reshape(editor, node) if moves_nothing(shape, order) else None


def permutation(editor: Editor, transpose: ir.Node) -> list[int] | None:
    shape = editor.shape(operand(transpose, 0))
    if shape is None:
        return None
    axes = list(range(len(shape)))
    order = list(transpose.attributes.get_ints("perm") or axes[::-1])
    return order if sorted(order) == axes else None


_SHORTCUTS: dict[str, Callable[[Editor, ir.Node], ir.Value | None]] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Dropout": _dropout,
    "Expand": _unless_it_grows,
    "Transpose": _transpose,
    **dict.fromkeys(("Concat", "Identity", "Sum"), _only_input),
    **dict.fromkeys(_RESHAPES, _reshape),
}


@dataclasses.dataclass
class RemoveDuplicates:
    _seen: dict[Hashable, ir.Node] = dataclasses.field(default_factory=dict)

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        if not is_deterministic(node) and operator_of(node) is None:
            return
        if any(each.type == ir.AttributeType.TENSOR for each in node.attributes.values()):
            return
        key = (
            node.domain,
            node.op_type,
            repr(sorted(attributes_of(node).items())),
            tuple(_identity(editor, value) for value in node.inputs),
            tuple(bool(value.name) for value in node.outputs),
        )
        twin = self._seen.get(key)
        if twin is None or twin.graph is None:
            self._seen[key] = node
        else:
            editor.replace(node, *twin.outputs)


def _identity(editor: Editor, value: ir.Value | None) -> Hashable:
    small = value and value.const_value and value.const_value.size <= LONGEST_LIST
    array = constant(value) if small else None
    return value if array is None else (array.dtype, array.shape, array.tobytes())
