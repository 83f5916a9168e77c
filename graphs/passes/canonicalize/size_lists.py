"""Computes each list of sizes from the earliest tensors that tell it, mostly the graph's inputs.

A Shape then neither keeps a large tensor alive nor stands between two nodes that could fuse.
"""

import itertools

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.shapes import Dim, Known, Shape


class RebuildSizeLists:
    def __init__(self, editor: Editor) -> None:
        self._holders: dict[Dim, tuple[ir.Value, int]] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._lists: dict[Shape, ir.Value] = {}
        for value in editor.graph.inputs:
            self._note(editor, value)

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        for value in node.outputs:
            self._note(editor, value)
        if node.domain != "":
            return
        known = editor.known[node.outputs[0]]
        sizes = known.values
        if sizes and known.shape and all(map(self._can_tell, sizes)):
            editor.replace(node, self._list(Emitter(editor, node), sizes))

    def _note(self, editor: Editor, value: ir.Value) -> None:
        for axis, size in enumerate(editor.shape(value) or () if value.name else ()):
            if isinstance(size, str) and not self._can_tell(size):
                self._holders[size] = value, axis

    def _can_tell(self, size: Dim) -> bool:
        return isinstance(size, int) or (size in self._holders and _exists(self._holders[size][0]))

    def _list(self, op: Emitter, sizes: Shape) -> ir.Value:
        if not _exists(self._lists.get(sizes)):
            parts = []
            for fixed, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
                if fixed:
                    parts.append(op.value([size for size in run if isinstance(size, int)]))
                else:
                    parts += [self._size(op, str(size)) for size in run]
            self._lists[sizes] = parts[0] if len(parts) == 1 else op("Concat", *parts, axis=0)
        return self._lists[sizes]

    def _size(self, op: Emitter, size: str) -> ir.Value:
        if _exists(self._lists.get((size,))):
            return self._lists[size,]
        formula = op.editor.sizes.formulas.get(size)
        if formula is not None and self._can_tell(formula.base):
            total = op("Add", self._size(op, formula.base), [formula.offset])
            result = op("Div", total, [formula.divisor])
            op.editor.known[result] = Known(ir.DataType.INT64, (1,), (size,))
        else:
            holder, axis = self._holders[size]
            if not _exists(self._shapes.get(holder)):
                self._shapes[holder] = op("Shape", holder)
            result = op("Gather", self._shapes[holder], [axis])
        self._lists[size,] = result
        return result


def _exists(value: ir.Value | None) -> bool:
    node = value and value.producer()
    return value is not None and (node is None or node.graph is not None)
