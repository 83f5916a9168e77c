"""Permutation fusion: a chain of Transposes and Reshapes → Reshape(Transpose(Reshape(x))).

Each Reshape must only cut axes into parts and join parts. Then all the Transposes move the same
parts, and one can do it. Networks that cut an image into patches or windows have such chains.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import has_one_use, is_standard, operand
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.canonicalize.identities import permutation
from ortgrad.opset.core.builder import is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.shapes import Dim, Shape, element_count
from ortgrad.opset.core.sizes import Integer
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

# ORT's Transpose is fast if it copies runs of at least this many elements.
_SHORTEST_RUN = 8
_LONGEST_CHAIN = 12


class PermutationFusion(Pass):
    """Matches the last Transpose of a chain."""

    def order(self) -> list[ir.Node]:
        return list(reversed(self.editor.graph))

    def matches(self, node: ir.Node) -> bool:
        return is_standard(node, "Transpose") and len(_chain(node)) > 1

    def rewrite(self, node: ir.Node) -> None:
        editor, chain = self.editor, _chain(node)
        x, result = operand(chain[0], 0), self._shape(node.outputs[0])
        decline_if(x in editor.on_host, "it is arithmetic on constants or shapes")
        # The parts are numbered. `stored` has their order in x, and `axes` those of each axis.
        sizes = list(self._shape(x))
        stored = list(range(len(sizes)))
        axes = [[part] for part in stored]
        for step in chain:
            if has_trait(step, Trait.RESHAPES):
                flat = [part for axis in axes for part in axis]
                before = tuple(sizes[part] for part in flat)
                sizes, cuts, axes = _finest_axes(before, self._shape(step.outputs[0]))
                stored = [piece for part in stored for piece in cuts[flat.index(part)]]
            elif order := permutation(editor, step):
                axes = [axes[axis] for axis in order]
            else:
                raise Declined("the order of a Transpose is unknown")

        shape = tuple(sizes[part] for part in stored)
        order = [stored.index(part) for axis in axes for part in axis]
        moved = max((axis + 1 for axis, source in enumerate(order) if axis != source), default=0)
        run = element_count(shape[moved:])
        decline_if(isinstance(run, int) and run < _SHORTEST_RUN, "it would copy short runs")
        decline_if(not (is_spellable(shape) and is_spellable(result)), "several sizes are dynamic")
        op = editor.builder(node, *chain)
        editor.replace(node, op.reshape(op.transpose(op.reshape(x, shape), order), result))

    def _shape(self, value: ir.Value) -> Shape:
        if (shape := self.editor.shape(value)) is None:
            raise Declined("a rank is unknown")
        return shape


def _chain(last: ir.Node) -> list[ir.Node]:
    """Returns the Transposes and Reshapes that lead only to this one, from the first Transpose."""
    chain = [last]
    while len(chain) < _LONGEST_CHAIN and (node := operand(chain[0], 0).producer()):
        moves = is_standard(node, "Transpose") or has_trait(node, Trait.RESHAPES)
        if not (moves and has_one_use(node.outputs[0])):
            break
        chain.insert(0, node)
    while not is_standard(chain[0], "Transpose"):
        del chain[0]
    return chain


def _finest_axes(before: Shape, after: Shape) -> tuple[list[Dim], list[list[int]], list[list[int]]]:
    """Returns the parts that both shapes are made of, and the parts of each axis of each shape.

    It cuts from the last axis on, and a dynamic size can only be what is left of an axis.
    """
    decline_if(element_count(before) is None, "a size is unknown")
    decline_if(element_count(before) != element_count(after), "the sizes may differ")
    sizes: list[Dim] = []
    parts: tuple[list[list[int]], ...] = tuple([[] for _ in shape] for shape in (before, after))
    rests = list(before), list(after)
    while True:
        for rest in rests:
            while rest and rest[-1] == 1:
                rest.pop()
        if not all(rests):
            decline_if(any(rests), "its axes do not nest")
            return sizes, parts[0], parts[1]
        ends = [rest[-1] for rest in rests]
        fixed = [size for size in ends if isinstance(size, int)]
        decline_if(0 in fixed or (not fixed and ends[0] != ends[1]), "its axes do not nest")
        size = min(fixed) if fixed else ends[0]
        for rest, axes in zip(rests, parts, strict=True):
            axes[len(rest) - 1].insert(0, len(sizes))
            rest[-1] = _quotient(rest[-1], size)
        sizes.append(size)


def _quotient(size: Dim, part: Dim) -> Dim:
    if size == part:
        return 1
    quotient = size // part if isinstance(size, Integer) and isinstance(part, int) else None
    decline_if(element_count([quotient, part]) != size, "its axes do not nest")
    return quotient
