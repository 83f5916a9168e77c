"""Kernel selection: a standard node → our operators, and the steps of programs."""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.graphs.mapping.rule import Source, decline_if
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.editor import Editor
from ortgrad.graphs.passes.select import elementwise, matmul, normalization, reductions, spatial
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.numerics import NARROW_TYPES
from ortgrad.opset.table import attributes_of, has_trait, operator_of
from ortgrad.opset.traits import Trait

_RULES = elementwise.RULES | matmul.RULES | normalization.RULES | reductions.RULES | spatial.RULES


class KernelSelection(Pass):
    """With `everything`, all that can move does: for a GPU, or for bits that repeat.

    Otherwise only the nodes that continue our own do, since they fuse and share our layout. ORT
    keeps the parts of a model that it would fuse itself.
    """

    def __init__(self, editor: Editor, *, everything: bool) -> None:
        super().__init__(editor)
        self._everything = everything
        self._moved_data: set[ir.Value] = set()

    def matches(self, node: ir.Node) -> bool:
        if node.domain != "" or node.outputs[0] in self.editor.on_host:
            return False
        if has_trait(node, Trait.KEEPS_AXES) and self._continues_ours(node):
            self._moved_data.update(node.outputs)
        return not has_trait(node, Trait.MOVES_DATA)

    def rewrite(self, node: ir.Node) -> None:
        editor = self.editor
        decline_if(node.op_type not in _RULES, "we have no kernel for it")
        if not self._everything:
            decline_if(has_trait(node, Trait.FAST_IN_ORT), "ORT's kernel is as fast")
            decline_if(not self._continues_ours(node), "it does not follow one of our nodes")
        ranked = all(editor.shape(v) is not None for v in (*operands(node), node.outputs[0]))
        decline_if(not ranked, "a rank is unknown")
        source = Source(node, attributes_of(node), editor.opset)
        editor.replace(node, _RULES[node.op_type](self.builder(node), source))

    def _continues_ours(self, node: ir.Node) -> bool:
        return node.outputs[0].dtype in NARROW_TYPES or any(
            value in self._moved_data or value.dtype in NARROW_TYPES or _is_ours(value.producer())
            for value in operands(node)
        )


def _is_ours(node: ir.Node | None) -> bool:
    return node is not None and (node.domain == STEP or operator_of(node) is not None)
