"""Operators that rearrange or repeat a whole tensor."""

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule


def _unchanged(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [dy]


def _cast(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    """Rounding to a narrow type is left to the walk, which knows whether X is a weight."""
    if ir.DataType.DOUBLE not in (node.x.dtype, node.y.dtype):
        return [dy]
    return [op.cast(dy, node.x.dtype or op.float_type)]


def _reshape(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op.reshape_like(dy, node.x)]


def _squeeze(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    axes = node.optional(1)
    return [op("Unsqueeze", dy, axes)] if axes and op.integers(axes) else _reshape(op, node, dy)


def _unsqueeze(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    axes = node.input(1)
    return [op("Squeeze", dy, axes)] if op.integers(axes) else _reshape(op, node, dy)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _transpose(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    order = node.attributes.get("perm")
    return [op("Transpose", dy, perm=_inverse(order) if order else None)]


def _concat(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    axis, parts = node.attributes["axis"], node.operands()
    known = [sizes[axis] for part in parts if (sizes := op.analysis.shape(part))]
    static = [size for size in known if isinstance(size, int)]
    if len(static) == len(parts):
        return op.several(len(parts), "Split", dy, static, axis=axis)
    lengths = op.concat(*(op.shape(part, [axis]) for part in parts))
    return op.several(len(parts), "Split", dy, lengths, axis=axis)


def _split(op: Emitter, node: Forward, *arriving: ir.Value | None) -> Gradients:
    parts = [dy or op.expand_like(0.0, y) for dy, y in zip(arriving, node.outputs, strict=True)]
    return [op("Concat", *parts, axis=node.attributes.get("axis", 0))]


def _expand(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op.sum_to(dy, node.x)]


def _tile(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    columns = [op("Unsqueeze", each, [1]) for each in (node.input(1), op.shape(node.x))]
    tiles = op.reshape(dy, op("Reshape", op("Concat", *columns, axis=1), [-1]))
    return [op.sum(tiles, range(0, 2 * op.rank(node.x), 2), keepdims=0)]


def _to_depth(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    """SpaceToDepth undoes only the order DCR, so both are spelt out."""
    block = node.attributes["blocksize"]
    cells = op.concat(
        op.shape(node.y, [0, 1]), op.shape(node.x, [2]), [block], op.shape(node.x, [3]), [block]
    )
    order = [0, 1, 3, 5, 2, 4] if node.attributes.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return [op.reshape_like(op("Transpose", op.reshape(dy, cells), perm=order), node.x)]


def _to_space(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    return [op("DepthToSpace", dy, **node.attributes)]


RULES: dict[str, Rule] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": _concat,
    "DepthToSpace": _to_depth,
    "Expand": _expand,
    "Flatten": _reshape,
    "Identity": _unchanged,
    "Reshape": _reshape,
    "SpaceToDepth": _to_space,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda op, node, dy: [op("Trilu", dy, node.optional(1), **node.attributes)],
    "Unsqueeze": _unsqueeze,
}
