"""Chooses the standard nodes that move onto our operators, and moves them."""

import contextlib

import onnx_ir as ir

from ortgrad.graphs.mapping.rule import Declined, Source
from ortgrad.graphs.passes.editor import Editor, operands
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.graphs.passes.select import elementwise, matmul, normalization, reductions, spatial
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.numerics import NARROW_TYPES
from ortgrad.opset.table import attributes_of, operator_of

_RULES = elementwise.RULES | matmul.RULES | normalization.RULES | reductions.RULES | spatial.RULES
# These work along the last axes, so they gain nothing from our layout, and ORT's are well tuned.
_FAST_IN_ORT = ("Gemm", "LayerNormalization", "LogSoftmax", "MatMul", "Softmax")
_KEEPS_AXES = ("Concat", "Expand", "Pad", "Slice", "Split")


class MoveOntoOurs:
    """With `everything`, all that can move does: for a GPU, or for bits that repeat.

    Otherwise only the nodes that continue our own do, since they fuse and share our layout. ORT
    keeps the parts of a model that it would fuse itself.
    """

    def __init__(self, *, everything: bool) -> None:
        self._everything = everything
        self._moved_data: set[ir.Value] = set()

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        if node.domain != "" or node.outputs[0] in editor.on_host:
            return
        if not self._everything and (
            node.op_type in _FAST_IN_ORT or not self._continues_ours(node)
        ):
            return
        if node.op_type in _KEEPS_AXES:
            self._moved_data.update(node.outputs)
        ranked = all(
            editor.shape(value) is not None for value in (*operands(node), node.outputs[0])
        )
        if node.op_type in _RULES and ranked:
            source = Source(node, attributes_of(node), editor.opset)
            with contextlib.suppress(Declined):
                editor.replace(node, _RULES[node.op_type](Emitter(editor, node), source))

    def _continues_ours(self, node: ir.Node) -> bool:
        return node.outputs[0].dtype in NARROW_TYPES or any(
            value in self._moved_data or value.dtype in NARROW_TYPES or _is_ours(value.producer())
            for value in operands(node)
        )


def _is_ours(node: ir.Node | None) -> bool:
    return node is not None and (node.domain == STEP or operator_of(node) is not None)
