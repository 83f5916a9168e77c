"""Runs whole regions of a network channels-last, with a Transpose only where data enters or leaves.

Filters and their gradients keep their layout, so nothing changes for parameters and their updates.
"""

import dataclasses

import onnx_ir as ir

from ortgrad.graphs.passes.components import components
from ortgrad.graphs.passes.editor import Editor, is_constant, operand
from ortgrad.graphs.passes.emitter import Emitter, is_spellable, set_attributes
from ortgrad.graphs.passes.fused_forms import make_fused
from ortgrad.graphs.passes.layout.rules import Change, change_of, data_rank, to_first, to_last
from ortgrad.graphs.passes.originals import CHANNELS_LAST
from ortgrad.opset.shapes import Shape, moves_nothing
from ortgrad.opset.table import attributes_of

# In the other layout, a kernel transposes each of its operands piece by piece and in cache. That
# costs about half as much as a Transpose node, which goes through memory.
_OPERANDS_PER_TRANSPOSE = 2
_FIRST_OPSET_WITH_UNSQUEEZE_INPUT = 13


def choose_layout(editor: Editor) -> None:
    changes = {node: change for node in editor.graph if (change := change_of(editor, node))}
    edges = [
        (producer, node)
        for node, change in changes.items()
        for index in change.inputs
        if (producer := _inner_source(editor, changes, node, index))
    ]
    for region in components(list(changes), edges):
        gains = sum(
            len(c.inputs) + len(c.outputs) for c in map(changes.__getitem__, region) if c.gains
        )
        if gains > _OPERANDS_PER_TRANSPOSE * _transposes(editor, changes, region):
            mover = _Mover(editor)
            for node, rank in [(node, data_rank(editor, node)) for node in region]:
                mover.move(node, changes[node], rank)


def _inner_source(
    editor: Editor, changes: dict[ir.Node, Change], node: ir.Node, index: int
) -> ir.Node | None:
    """The producer of an input, if it could hand it over channels-last."""
    value = operand(node, index)
    producer = value.producer()
    if producer not in changes or value.index() not in changes[producer].outputs:
        return None
    return producer if len(editor.shape(value) or ()) == data_rank(editor, node) else None


def _transposes(editor: Editor, changes: dict[ir.Node, Change], region: list[ir.Node]) -> int:
    """How many tensors would really be rearranged at the region's edges."""
    inner, crossing = set(), set()
    for node in region:
        for index in changes[node].inputs:
            if _inner_source(editor, changes, node, index):
                inner.add((node, index))
            else:
                crossing.add(operand(node, index))
    for node in region:
        outputs = (node.outputs[index] for index in changes[node].outputs)
        crossing.update(value for value in outputs if not inner.issuperset(value.uses()))
    rank = data_rank(editor, region[0])
    return sum(
        not is_constant(value) and not moves_nothing(_padded(editor, value, rank), to_last(rank))
        for value in crossing
    )


def _padded(editor: Editor, value: ir.Value, rank: int) -> Shape:
    shape = editor.shape(value) or ()
    return (1,) * (rank - len(shape)) + shape


class _Mover:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._last: dict[ir.Value, ir.Value] = {}

    def move(self, node: ir.Node, change: Change, rank: int) -> None:
        editor, op = self._editor, Emitter(self._editor, node)
        if node.op_type == "Shape":
            span = slice(*map(attributes_of(node).get, ("start", "end")))
            if (x := self._last.get(operand(node, 0))) and to_first(rank)[span]:
                editor.replace(node, op("Gather", op("Shape", x), to_first(rank)[span]))
            return
        for index in change.inputs:
            editor.set_input(node, index, self._channels_last(op, operand(node, index), rank))
        for index in change.lists:
            halves = (0, rank) if node.op_type == "Pad" else (0,)
            order = [half + axis for half in halves for axis in to_last(rank)]
            editor.set_input(node, index, op("Gather", operand(node, index), order))
        for index, items in change.constants.items():
            editor.set_input(node, index, op.value(items))
        make_fused(node)
        set_attributes(node, **change.attributes)
        for index in change.outputs:
            self._restore(node, node.outputs[index], rank)

    def _channels_last(self, op: Emitter, value: ir.Value, rank: int) -> ir.Value:
        if value not in self._last:
            full, shape = value, _padded(self._editor, value, rank)
            missing = list(range(rank - len(self._editor.shape(value) or ())))
            if missing and is_spellable(shape):
                full = op.reshape(value, shape)
            elif missing and self._editor.opset < _FIRST_OPSET_WITH_UNSQUEEZE_INPUT:
                full = op("Unsqueeze", value, axes=missing)
            elif missing:
                full = op("Unsqueeze", value, missing)
            self._last[value] = op("Transpose", full, perm=to_last(rank))
        return self._last[value]

    def _restore(self, node: ir.Node, value: ir.Value, rank: int) -> None:
        """Give the users of an output a Transpose of it, which goes once they have all moved."""
        editor, known = self._editor, self._editor.known[value]
        name, shape = value.name, known.shape or ()
        original = ir.Value(name=name, type=value.type)
        value.replace_all_uses_with(original)
        value.name = editor.names.fresh(f"{name}{CHANNELS_LAST}")
        editor.known[original] = known
        editor.known[value] = dataclasses.replace(
            known, shape=tuple(shape[i] for i in to_last(rank))
        )
        back = ir.node("Transpose", [value], {"perm": to_first(rank)}, outputs=[original])
        back.name = editor.names.fresh(f"{node.name}/Transpose")
        node.append(back)
        self._last[original] = value
