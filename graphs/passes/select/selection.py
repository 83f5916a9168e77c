"""Kernel selection: a standard node → our operators, and the steps of programs.

The node's record in `opset/standard/` gives either a fast form, or a decomposition into other
standard nodes, which are then selected in turn.
"""

import math

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    fed_inputs,
    is_constant,
    is_discrete,
    is_standard,
    is_used,
    operand,
    operands,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import NARROW_TYPES
from ortgrad.opset.core.table import has_record, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.kernels import require_float32
from ortgrad.opset.standard.shape_rules import MALFORMED

# With fewer rows, a linear layer only streams its weights, and has little to gain from fusion.
_FEWEST_TOKENS = 16


class KernelSelection(Pass):
    """With `everything`, all that can move does: for a GPU, or for bits that repeat.

    Otherwise only the nodes that continue our own do, since they fuse and share our layout. ORT
    keeps the parts of a model that it would fuse itself. A linear layer on tokens always moves,
    since our kernel takes its bias, its residual and its activation.
    """

    def __init__(self, editor: Editor, *, everything: bool) -> None:
        super().__init__(editor)
        self._everything = everything
        self._moved_data: set[ir.Value] = set()

    def matches(self, node: ir.Node) -> bool:
        if not (node.domain == "" or has_record(node)) or node.outputs[0] in self.editor.on_host:
            return False
        if has_trait(node, Trait.KEEPS_AXES | Trait.REARRANGES) and self._continues_ours(node):
            self._moved_data.update(node.outputs)
        return not has_trait(node, Trait.MOVES_DATA | Trait.QUANTIZED)

    def rewrite(self, node: ir.Node) -> None:
        if not (self._everything or self._is_linear_layer(node)):
            decline_if(has_trait(node, Trait.FAST_IN_ORT), "ORT's kernel is as fast")
            decline_if(not self._continues_ours(node), "it does not follow one of our nodes")
        self._select(node)

    def _select(self, node: ir.Node) -> None:
        """Applies the fast form of the node's record, or else selects each of its parts."""
        editor, record, op = self.editor, record_of(node), self.editor.builder(node)
        decline_if(not (record.fast or record.decomposition), "we have no kernel for it")
        decline_if(has_trait(node, Trait.BLOCKED), "its layout is ORT's own")
        ranked = all(editor.shape(v) is not None for v in (*operands(node), node.outputs[0]))
        decline_if(not ranked, "a rank is unknown")
        view = Node.of(node, editor.opset)
        if record.fast:
            decline_if(any(map(is_used, node.outputs[1:])), "its other outputs are used")
            editor.replace(node, record.fast(op, view))
            return
        require_float32([view.y, *(v for v in operands(node) if not is_discrete(v))])
        try:
            results = record.decompose(op, view)
        except MALFORMED as error:
            raise Declined(f"its inputs or attributes do not fit: {error}") from error
        decline_if(any(map(is_used, node.outputs[len(results) :])), "its other outputs are used")
        grows = has_trait(node, Trait.NORMALIZES) and not editor.same_shape(view.x, results[0])
        decline_if(grows, "its parameters may not fit")
        editor.replace(node, *results)
        for part in op.nodes:
            if part.graph is not None and self.matches(part):
                self.attempt(self._select, part)  # If that is declined, ORT runs the part.

    def _is_linear_layer(self, node: ir.Node) -> bool:
        if not is_standard(node, "MatMul") or not is_constant(operand(node, 1)):
            return False
        tokens = (self.editor.shape(operand(node, 0)) or ())[1:-1]
        fixed = [size for size in tokens if isinstance(size, int)]
        return len(fixed) < len(tokens) or math.prod(fixed) >= _FEWEST_TOKENS

    def _continues_ours(self, node: ir.Node) -> bool:
        return node.outputs[0].dtype in NARROW_TYPES or any(
            value in self._moved_data or value.dtype in NARROW_TYPES or is_ours(value.producer())
            for value in operands(node)
        )


def has_work_for_us(graph: ir.Graph) -> bool:
    """Whether CPU inference gains from the passes: the graph has our nodes, or is an encoder.

    A decoder that appends to a cache runs one token at a time, and ORT has kernels of its own for a
    quantised model.
    """
    if any(map(operator_of, graph)):
        return True
    layers = (node for node in graph if is_standard(node, "MatMul") and len(operands(node)) == 2)
    on_tokens = any(
        _is_weight(operand(n, 1)) and len(operand(n, 0).shape or ()) > 2 for n in layers
    )
    caches = (value for value in fed_inputs(graph) if len(value.shape or ()) > 3)
    return (
        on_tokens
        and any(is_standard(node, "Softmax") for node in graph)
        and not any(has_trait(node, Trait.QUANTIZED) for node in graph)
        and not any(is_standard(user, "Concat") for value in caches for user in value.consumers())
    )


def _is_weight(value: ir.Value) -> bool:
    """Whether the value is a constant, perhaps behind the Casts that round and widen it."""
    while (node := value.producer()) and is_standard(node, "Cast") and operands(node):
        value = operand(node, 0)
    return is_constant(value)


def require_no_codes(node: ir.Node) -> None:
    """Declines a node next to a quantised one, since ORT may run both as one integer kernel."""
    neighbours = (*node.predecessors(), *node.successors())
    decline_if(any(has_trait(each, Trait.QUANTIZED) for each in neighbours), "it is quantised")


def is_ours(node: ir.Node | None) -> bool:
    return node is not None and (node.domain == STEP or operator_of(node) is not None)
