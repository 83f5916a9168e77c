"""Replaces what is read from sequences by operators on tensors, which have gradients.

Exporters write `split`, `chunk`, `unbind` and Python's lists as sequences. Where the graph fixes
the tensors of one, they are used directly. Where it does not, a piece of a split is a Slice.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import (
    hand_over,
    is_standard,
    operand,
    operands,
    optional,
    remove_dead,
)
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.shape_rules import MALFORMED

_INT64 = ir.DataType.INT64


def dissolve_sequences(model: ir.Model) -> None:
    """The model must be at an opset in which Split and Squeeze take lists as inputs."""
    nodes = [node for node in model.graph.all_nodes() if has_trait(node, Trait.CONTAINER)]
    if not nodes:
        return
    lists, names, made = _Lists(ShapeAnalysis(model)), Names(model), list[ir.Node]()
    for node in nodes:
        op = Builder(node, names)
        try:
            result = lists.visit(op, node)
        except MALFORMED:  # ORT will say what is wrong with the node.
            result = None
        if result is not None:
            hand_over(node.outputs[0], result)
        made += [*op.nodes, node]
    remove_dead(made)


class _Lists:
    """Knows the tensors of each sequence so far, if the graph fixes them."""

    def __init__(self, analysis: ShapeAnalysis) -> None:
        self._analysis = analysis
        self._known: dict[ir.Value | None, list[ir.Value]] = {}

    def visit(self, op: Builder, node: ir.Node) -> ir.Value | None:
        """Notes the sequence that a node gives, or returns a value in place of its tensor."""
        items, output = self._known.get(optional(node, 0)), node.outputs[0]
        match node.op_type:
            case "SequenceEmpty" | "SequenceConstruct":
                self._known[output] = operands(node)
            case "SplitToSequence" if (pieces := self._split(op, node)) is not None:
                self._known[output] = pieces
            case "SequenceInsert" if items is not None:
                if (at := self._position(node, 2, len(items))) is not None:
                    self._known[output] = [*items[:at], operand(node, 1), *items[at:]]
            case "SequenceErase" if items and (at := self._position(node, 1, -1)) is not None:
                self._known[output] = rest = list(items)
                del rest[at]
            case "SequenceAt" if items and (at := self._position(node, 1, 0)) is not None:
                return op("Identity", items[at])
            case "SequenceAt" if is_standard(
                split := operand(node, 0).producer(), "SplitToSequence"
            ):
                assert split is not None
                return _piece(op, split, operand(node, 1), self._analysis)
            case "ConcatFromSequence" if items:
                axis = node.attributes["axis"].as_int()
                if node.attributes.get_int("new_axis"):
                    items = [op("Unsqueeze", item, [axis]) for item in items]
                return op("Concat", *items, axis=axis)
        return None

    def _position(self, node: ir.Node, index: int, default: int) -> int | None:
        if (value := optional(node, index)) is None:
            return default
        position = self._analysis.constant(value)
        return None if position is None else int(position.item())

    def _split(self, op: Builder, node: ir.Node) -> list[ir.Value] | None:
        x, given, axis = operand(node, 0), optional(node, 1), node.attributes.get_int("axis", 0)
        listed = self._analysis.shape(given) if given else ()
        if listed and isinstance(listed[0], int) and given is not None:
            return op.several(listed[0], "Split", x, op.cast(given, _INT64), axis=axis)
        shape = self._analysis.shape(x)
        step = self._position(node, 1, 1) if listed == () else None
        if not shape or not step or not isinstance(total := shape[axis], int) or not total:
            return None
        sizes = np.diff([*range(0, total, step), total]).astype(np.int64)
        pieces = op.several(len(sizes), "Split", x, sizes, axis=axis)
        return [op("Squeeze", each, [axis]) for each in pieces] if _drops_axis(node) else pieces


def _drops_axis(split: ir.Node) -> bool:
    return optional(split, 1) is None and not split.attributes.get_int("keepdims", 1)


def _piece(
    op: Builder, split: ir.Node, position: ir.Value, analysis: ShapeAnalysis
) -> ir.Value | None:
    """Cuts one tensor of a SplitToSequence out of its input."""
    x, given, axis = operand(split, 0), optional(split, 1), split.attributes.get_int("axis", 0)
    if _drops_axis(split):
        return op("Gather", x, op("Reshape", position, np.zeros(0, np.int64)), axis=axis)
    if (listed := analysis.shape(given) if given else ()) is None:
        return None
    size, index = op.cast(given, _INT64) if given else op.value(1), op("Reshape", position, [1])
    if listed:
        starts, size = op("CumSum", size, 0, exclusive=1), op("Gather", size, index)
    else:
        starts = op("Range", 0, op("Gather", op("Shape", x), axis), size)
    start = op("Gather", starts, index)
    return op("Slice", x, start, op("Add", start, size), [axis])
