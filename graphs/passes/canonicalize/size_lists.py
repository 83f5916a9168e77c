"""Shape hoisting: Shape(f(x)) → arithmetic on Shape(x).

Each list of sizes is computed from the earliest tensors that tell it, mostly the graph's inputs. A
Shape then neither keeps a large tensor alive nor stands between two nodes that could fuse.
"""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.graphs.mapping.rule import decline_if
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.editor import Editor
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.conv import CONV_FPROP
from ortgrad.opset.conv_problem import SAME_MODES, ConvProblem
from ortgrad.opset.internal.conv import FUSED_CONV_FPROP
from ortgrad.opset.shapes import Dim, Known, Shape
from ortgrad.opset.sizes import Size
from ortgrad.opset.table import attributes_of, operator_of

_LARGEST_DIVISOR = 2**20


class _Formula(NamedTuple):
    """The size `(base + offset) // divisor`, which is what a chain of convolutions makes of it."""

    base: Dim
    offset: int = 0
    divisor: int = 1


class ShapeHoisting(Pass):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._holders: dict[Dim, tuple[ir.Value, int]] = {}
        self._formulas: dict[Dim, _Formula] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._lists: dict[Shape, ir.Value] = {}
        for value in editor.graph.inputs:
            self._note(value)

    def matches(self, node: ir.Node) -> bool:
        operator = operator_of(node)
        if operator is CONV_FPROP or operator is FUSED_CONV_FPROP:
            self._note_formulas(node)
        for value in node.outputs:
            self._note(value)
        if node.domain != "" or not (known := self.editor.known[node.outputs[0]]).values:
            return False
        return known.dtype == ir.DataType.INT64 and len(known.shape or ()) == 1

    def rewrite(self, node: ir.Node) -> None:
        sizes = self.editor.known[node.outputs[0]].values or ()
        decline_if(not all(map(self._can_tell, sizes)), "no earlier tensor has these sizes")
        self.editor.replace(node, self._list(self.builder(node), sizes))

    def _note(self, value: ir.Value) -> None:
        for axis, size in enumerate(self.editor.shape(value) or () if value.name else ()):
            if isinstance(size, Size) and not self._can_tell(size):
                self._holders[size] = value, axis

    def _note_formulas(self, conv: ir.Node) -> None:
        x, w, y = (self.editor.shape(each) for each in (*operands(conv)[:2], conv.outputs[0]))
        operator = operator_of(conv)
        if operator is None or x is None or w is None or y is None or all(map(self._can_tell, y)):
            return
        attributes = operator.bind(attributes_of(conv), conv.inputs).attributes
        problem = ConvProblem.of(attributes, len(y) - 2)
        before, after = (problem.split("X", shape)[2] for shape in (x, y))
        kernel = problem.for_filter.split("W", w)[2]
        for axis, old, new, taps in zip(problem.axes, before, after, kernel, strict=True):
            if isinstance(taps, int) and not self._can_tell(new):
                margin = -1 if axis.auto_pad in SAME_MODES else sum(axis.pads) - axis.reach(taps)
                base, offset, divisor = self._formulas.get(old, _Formula(old))
                offset += (margin + axis.stride) * divisor
                if base != new and divisor * axis.stride <= _LARGEST_DIVISOR:
                    self._formulas.setdefault(new, _Formula(base, offset, divisor * axis.stride))

    def _can_tell(self, size: Dim) -> bool:
        return isinstance(size, int) or (size in self._holders and _exists(self._holders[size][0]))

    def _list(self, op: Emitter, sizes: Shape) -> ir.Value:
        if not _exists(self._lists.get(sizes)):
            parts = []
            for fixed, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
                if fixed:
                    parts.append(op.value([size for size in run if isinstance(size, int)]))
                else:
                    parts += [self._size(op, size) for size in run]
            self._lists[sizes] = parts[0] if len(parts) == 1 else op("Concat", *parts, axis=0)
        return self._lists[sizes]

    def _size(self, op: Emitter, size: Dim) -> ir.Value:
        if _exists(self._lists.get((size,))):
            return self._lists[size,]
        formula = self._formulas.get(size)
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
