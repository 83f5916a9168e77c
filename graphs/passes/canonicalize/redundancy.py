"""Removes the nodes whose work nobody needs, or that another node does already.

Dead-code elimination:             y = f(x), with y unused  →  nothing
Common-subexpression elimination:  y = f(x), z = f(x)       →  y = f(x), z = y
"""

from collections.abc import Hashable

import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant, discard, is_used
from ortgrad.graphs.ir.editor import Editor, is_deterministic
from ortgrad.graphs.ir.provenance import add_origins
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.shapes import LONGEST_LIST
from ortgrad.opset.core.table import attributes_of, operator_of


class DeadCodeElimination(Pass):
    def matches(self, node: ir.Node) -> bool:
        return bool(node.outputs) and not any(map(is_used, node.outputs))

    def rewrite(self, node: ir.Node) -> None:
        discard(node)


class CommonSubexpressionElimination(Pass):
    """Leaves steps alone, because it costs less to repeat one than to store its result.

    Unlike onnx-ir's pass, it takes equal short constants for one, and it records the origins.
    """

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._first: dict[Hashable, ir.Node] = {}
        self._contents: dict[ir.Value | None, Hashable] = {None: None}

    def matches(self, node: ir.Node) -> bool:
        if not is_deterministic(node) and operator_of(node) is None:
            return False
        if any(each.type == ir.AttributeType.TENSOR for each in node.attributes.values()):
            return False
        key = self._key(node)
        if key not in self._first or self._first[key].graph is None:
            self._first[key] = node
        return self._first[key] is not node

    def rewrite(self, node: ir.Node) -> None:
        twin = self._first[self._key(node)]
        add_origins(twin, [node])
        self.editor.replace(node, *twin.outputs)

    def _key(self, node: ir.Node) -> Hashable:
        return (
            node.domain,
            node.op_type,
            repr(sorted(attributes_of(node).items())) if node.attributes else "",
            tuple(map(self._content, node.inputs)),
            tuple(bool(value.name) for value in node.outputs),
        )

    def _content(self, value: ir.Value | None) -> Hashable:
        if value not in self._contents:
            short = value and value.const_value and value.const_value.size <= LONGEST_LIST
            array = constant(value) if short else None
            content = value if array is None else (array.dtype, array.shape, array.tobytes())
            self._contents[value] = content
        return self._contents[value]
