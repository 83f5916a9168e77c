"""Repeats a cheap step for each of its users, where that costs less than storing its result."""

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, is_step, operands
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.internal.pointwise import REDUCE
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.shapes import is_single
from ortgrad.opset.table import operator_of

_MOST_COPIES = 8


def recompute_broadcasts(editor: Editor) -> None:
    """Such as `x - mean`. To read X and a few means is no more than to read the difference."""
    for node in reversed(list(editor.graph)):
        if not is_step(node, "Add", "Sub", "Mul", "Div") or not _stretches(editor, node):
            continue
        y = node.outputs[0]
        users = list(dict.fromkeys(use.node for use in y.uses()))
        fusable = all(user.domain == STEP or operator_of(user) is REDUCE for user in users)
        for user in users[1:] if fusable and len(users) <= _MOST_COPIES else ():
            copy = Emitter(editor, node).step(node.op_type, *operands(node), dtype=y.dtype)
            for index in [index for index, value in enumerate(user.inputs) if value is y]:
                editor.set_input(user, index, copy)


def _stretches(editor: Editor, node: ir.Node) -> bool:
    full = editor.shape(node.outputs[0]) or ()
    return any(
        (shape := editor.shape(value)) is not None
        and not is_single(shape)
        and sum(size != 1 for size in shape) < sum(size != 1 for size in full)
        for value in operands(node)
    )
