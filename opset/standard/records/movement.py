"""Operators that rearrange, join or repeat whole tensors."""

import onnx_ir as ir

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import folds, mixing, shape_rules
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record, kind
from ortgrad.opset.standard.reference import movement


def _reshape_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    return [op.reshape_like(dy, node.x)]


def _squeeze_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    axes = node.optional(1)
    return (
        [op("Unsqueeze", dy, axes)]
        if axes and op.integers(axes)
        else _reshape_gradient(op, node, dy)
    )


def _unsqueeze_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    axes = node.input(1)
    return [op("Squeeze", dy, axes)] if op.integers(axes) else _reshape_gradient(op, node, dy)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _transpose_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    order = node.attributes.get("perm")
    return [op("Transpose", dy, perm=_inverse(order) if order else None)]


def _concat_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    axis, parts = node.attributes["axis"], node.operands()
    known = [sizes[axis] for part in parts if (sizes := op.known(part).shape)]
    static = [size for size in known if isinstance(size, int)]
    if len(static) == len(parts):
        return op.several(len(parts), "Split", dy, static, axis=axis)
    lengths = op.concat(*(op.shape(part, [axis]) for part in parts))
    return op.several(len(parts), "Split", dy, lengths, axis=axis)


def _split_gradient(op: GradientBuilder, node: Node, *arriving: ir.Value | None) -> Gradients:
    parts = [dy or op.expand_like(0.0, y) for dy, y in zip(arriving, node.outputs, strict=True)]
    return [op("Concat", *parts, axis=node.attributes.get("axis", 0))]


def _tile_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    columns = [op("Unsqueeze", each, [1]) for each in (node.input(1), op.shape(node.x))]
    tiles = op("Reshape", dy, op("Reshape", op("Concat", *columns, axis=1), [-1]), allowzero=1)
    return [op.sum(tiles, range(0, 2 * op.rank(node.x), 2), keepdims=0)]


def _depth_to_space_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Moves dY back with Reshape and Transpose, because SpaceToDepth undoes only the mode DCR."""
    block = node.attributes["blocksize"]
    cells = op.concat(
        op.shape(node.y, [0, 1]), op.shape(node.x, [2]), [block], op.shape(node.x, [3]), [block]
    )
    order = [0, 1, 3, 5, 2, 4] if node.attributes.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return [
        op.reshape_like(op("Transpose", op("Reshape", dy, cells, allowzero=1), perm=order), node.x)
    ]


# An operator that changes only the shape.
_view = kind(Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW, data=1)
# One that joins, cuts or repeats along axes.
_along_axes = kind(Trait.MOVES_DATA | Trait.KEEPS_AXES, mixes=mixing.nothing)

RECORDS = (
    _view("Identity", Trait.ELEMENTWISE, fold=folds.identity, gradient=lambda op, node, dy: [dy]),
    _view(
        "Flatten",
        shape_rule=shape_rules.flatten,
        gradient=_reshape_gradient,
        reference=movement.flatten,
    ),
    _view(
        "Reshape",
        shape_rule=shape_rules.reshape,
        fold=folds.reshape,
        gradient=_reshape_gradient,
        example={"shape": [0, -1]},
    ),
    _view(
        "Squeeze",
        shape_rule=shape_rules.squeeze,
        fold=folds.squeeze,
        gradient=_squeeze_gradient,
        reference=movement.squeeze,
        example={"data": (2, 1, 3)},
    ),
    _view(
        "Unsqueeze",
        fold=folds.unsqueeze,
        gradient=_unsqueeze_gradient,
        reference=movement.unsqueeze,
        example={"axes": [1]},
    ),
    Record(
        "Transpose",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RUNS_NARROW,
        data=1,
        fold=folds.transpose,
        gradient=_transpose_gradient,
    ),
    Record(
        "DepthToSpace",
        Trait.MOVES_DATA,
        shape_rule=shape_rules.depth_to_space,
        mixes=mixing.all_but_batch,
        gradient=_depth_to_space_gradient,
        example={"blocksize": 2},
    ),
    Record(
        "SpaceToDepth",
        Trait.MOVES_DATA,
        shape_rule=shape_rules.space_to_depth,
        mixes=mixing.all_but_batch,
        gradient=lambda op, node, dy: [op("DepthToSpace", dy, **node.attributes)],
        example={"input": (2, 3, 4, 4), "blocksize": 2},
    ),
    _along_axes(
        "Concat",
        Trait.RUNS_NARROW,
        shape_rule=shape_rules.concat,
        fold=folds.concat,
        gradient=_concat_gradient,
        example={"axis": 1},
    ),
    _along_axes(
        "Split",
        Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.split,
        gradient=_split_gradient,
        example={"num_outputs": 1},
    ),
    _along_axes(
        "Expand",
        Trait.GENERATES,
        data=1,
        shape_rule=shape_rules.expand,
        fold=folds.expand,
        gradient=lambda op, node, dy: [op.sum_to(dy, node.x)],
        example={"shape": [3, 1, 1, 1, 1]},
    ),
    _along_axes(
        "Tile",
        Trait.GENERATES,
        data=1,
        shape_rule=shape_rules.tile,
        gradient=_tile_gradient,
        example={"repeats": [1, 2, 1, 3]},
    ),
    Record(
        "Trilu",
        Trait.MOVES_DATA,
        data=1,
        mixes=mixing.matrices,
        gradient=lambda op, node, dy: [op("Trilu", dy, node.optional(1), **node.attributes)],
    ),
)
