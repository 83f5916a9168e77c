"""Tells which subgraphs a gradient can pass through, and turns a loop's lists into stacks.

TorchScript writes `items.append(h)` in a loop as a sequence that the Loop carries, and the
`torch.stack` after it as ConcatFromSequence. That is a scan output, which has a gradient.
"""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import discard, hand_over, is_standard, operand, optional, substitute
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.table import attributes_of, describe, has_trait, subgraphs_of
from ortgrad.opset.core.traits import Trait

_FIRST_CARRIED = 2  # A Loop and its body first take the trip count and the condition.


def why_no_gradient(node: ir.Node) -> str | None:
    """Returns why a node's subgraphs cannot be run again and then backwards, or else None."""
    if node.op_type == "SequenceMap":
        return "a gradient cannot pass through a sequence"
    for graph in subgraphs_of(node):
        for index, value in enumerate(graph.inputs):
            if not (isinstance(value.type, ir.TensorType | None) or _is_list(node, index)):
                return f"a gradient cannot pass through {value.name!r}, which is no tensor"
        for inner in filter(_draws, graph.all_nodes()):
            return f"its gradient must repeat {describe(inner)}, which would draw anew"
    return None


def _draws(node: ir.Node) -> bool:
    """Whether a node is random. A Dropout is so only if it can be in training mode."""
    if node.op_type != "Dropout":
        return has_trait(node, Trait.RANDOM)
    mode = optional(node, 2)
    return mode is not None and ((fixed := fold_value(mode)) is None or bool(fixed.any()))


def stack_lists(model: ir.Model) -> None:
    """Replaces each list that a Loop only appends to, and that is then joined, by a scan output."""
    for node in [node for node in model.graph.all_nodes() if is_standard(node, "Loop")]:
        while index := next((i for i in range(len(node.inputs)) if _is_list(node, i)), None):
            node = _stack(node, index, Names(model))


def _is_list(loop: ir.Node, index: int) -> bool:
    """Whether a Loop's input starts empty, gains one tensor in each trip, and is only joined."""
    first = optional(loop, index)
    if not is_standard(loop, "Loop") or not first or index < _FIRST_CARRIED:
        return False
    (body,) = subgraphs_of(loop)
    fits = index < min(len(body.inputs), len(body.outputs) + 1, len(loop.outputs) + _FIRST_CARRIED)
    if not fits or not is_standard(first.producer(), "SequenceEmpty"):
        return False
    old, new = body.inputs[index], body.outputs[index - 1]
    insert, last = new.producer(), loop.outputs[index - _FIRST_CARRIED]
    if insert is None or not is_standard(insert, "SequenceInsert") or optional(insert, 2):
        return False
    alone = list(old.uses()) == [(insert, 0)] and not (old.is_graph_output() or new.uses())
    shape = operand(insert, 1).shape
    joined = all(_joins_alike(use.node, shape) for use in last.uses())
    return alone and joined and not last.is_graph_output()


def _joins_alike(node: ir.Node, shape: ir.Shape | None) -> bool:
    """Whether a node joins a list of tensors that must all have one shape."""
    if not is_standard(node, "ConcatFromSequence") or shape is None:
        return False
    axis = node.attributes.get_int("axis", len(shape) + 1)
    if node.attributes.get_int("new_axis"):
        return -len(shape) - 1 <= axis <= len(shape)
    return -len(shape) <= axis < len(shape) and isinstance(shape[axis], int)


def _stack(loop: ir.Node, index: int, names: Names) -> ir.Node:
    """Returns the Loop that takes this one's place."""
    (body,) = subgraphs_of(loop)
    insert = body.outputs.pop(index - 1).producer()
    assert insert is not None
    item = operand(insert, 1)
    body.outputs.append(Builder(body, names, insert.name)("Identity", item))
    body.outputs[-1].type, body.outputs[-1].shape = item.type, item.shape
    discard(insert)
    del body.inputs[index]

    op, inputs, outputs = Builder(loop, names), list(loop.inputs), list(loop.outputs)
    del inputs[index]
    listed = outputs.pop(index - _FIRST_CARRIED)
    *results, stack = op.several(len(loop.outputs), "Loop", *inputs, body=body)
    for join, _ in listed.uses():
        substitute(join, [_joined(Builder(join, names), join, stack, len(item.shape or ()))])
    for old, new in zip(outputs, results, strict=True):
        hand_over(old, new)
    op.nodes[-1].name = loop.name
    loop.attributes.clear()
    discard(loop)
    return op.nodes[-1]


def _joined(op: Builder, join: ir.Node, stack: ir.Value, rank: int) -> ir.Value:
    """Does what a ConcatFromSequence does, with the tensors stacked along the first axis."""
    attributes = attributes_of(join)
    new_axis = attributes.get("new_axis", 0)
    axis = range(rank + new_axis)[attributes["axis"]]
    moved = op("Transpose", stack, perm=[*range(1, axis + 1), 0, *range(axis + 1, rank + 1)])
    if new_axis:
        return moved
    merged = op("Mul", *(op("Shape", moved, start=at, end=at + 1) for at in (axis, axis + 1)))
    sizes = op.concat(op("Shape", moved, end=axis), merged, op("Shape", moved, start=axis + 2))
    return op("Reshape", moved, sizes, allowzero=1)
