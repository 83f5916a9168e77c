"""Layer, RMS and group normalisation, with the sums that ORT has fused in front of them."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.contrib.parts import fixed_size, fused, plus, positions
from ortgrad.opset.standard.reference.contrib import normalization

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_NORM = Trait.NORMALIZES | Trait.FAST_IN_ORT
# Either term of the sum may be a weight, such as a table of positions.
_TERMS = {0: "bias", 1: "bias"}


def _asks_for(node: Node, *outputs: int) -> bool:
    return any(value.name for at, value in enumerate(node.outputs) if at in outputs)


def _rms_norm(op: Builder, node: Node, x: ir.Value, scale: ir.Value, axis: int) -> list[ir.Value]:
    """Returns the result, and the inverse of the root mean square."""
    square = op("ReduceMean", x * x, list(range(op.rank(x)))[axis:])
    inverse = op("Reciprocal", op("Sqrt", square + node["epsilon"]))
    return [x * inverse * scale, inverse]


def _skip_layer_norm(op: Builder, node: Node) -> list[ir.Value]:
    total = plus(node.x, node.input(1), node.optional(4))
    inputs, epsilon = (total, node.input(2), node.optional(3)), node["epsilon"]
    if _asks_for(node, 1, 2):
        return [*op.several(3, "LayerNormalization", *inputs, epsilon=epsilon), total]
    # Nothing reads the two statistics, so any value can stand in their places.
    return [op("LayerNormalization", *inputs, epsilon=epsilon), total, total, total]


def _skip_rms_norm(op: Builder, node: Node) -> list[ir.Value]:
    """It subtracts no mean, and gives zeros for one."""
    total = plus(node.x, node.input(1), node.optional(3))
    y, inverse = _rms_norm(op, node, total, node.input(2), -1)
    return [y, op.expand_like(0.0, inverse), inverse, total]


def _embed_layer_norm(op: Builder, node: Node) -> list[ir.Value]:
    """Sums the embeddings of word, position and segment. It also counts each sequence's tokens."""
    ids, segments, mask = node.x, node.optional(1), node.optional(7)
    total = plus(
        op("Gather", node.input(2), ids),
        op("Gather", node.input(3), node.optional(8) or positions(op, ids, 1)),
        segments and op("Gather", node.input(4), segments),
    )
    y = op("LayerNormalization", total, node.input(5), node.input(6), epsilon=node["epsilon"])
    marks = op.expand_like(op.value(0), ids) if mask is None else op.cast(mask, _INT64)
    counts = op.sum(op.cast(op("Equal", marks, 1), _INT64), [1], keepdims=0)
    # The Reshape lets shape analysis prove that the counts have the batch of the ids.
    return [y, op.cast(op("Reshape", counts, op.shape(ids, [0])), _INT32), total]


def _group_norm(op: Builder, node: Node, x: ir.Value) -> ir.Value:
    """Standardizes each group of channels in the data's own layout, and may then apply SiLU."""
    groups, channels = node["groups"], fixed_size(op, node.input(1), 0)
    decline_if(op.rank(x) != 4 or channels % groups != 0, "its groups do not fit its input")
    if node["channels_last"]:
        cut, axes, column = [0, -1, groups, channels // groups], [1, 3], [channels]
    else:
        cut, axes, column = [0, groups, -1], [2], [channels, 1, 1]
    rows = op("Reshape", x, cut)
    deviation = rows - op("ReduceMean", rows, axes)
    variance = op("ReduceMean", deviation * deviation, axes)
    normal = deviation * op("Reciprocal", op("Sqrt", variance + node["epsilon"]))
    scale, shift = (op.reshape(node.input(index), tuple(column)) for index in (1, 2))
    y = op("Reshape", normal, op.shape(x)) * scale + shift
    return op("Swish", y) if node["activation"] else y


def _skip_group_norm(op: Builder, node: Node) -> list[ir.Value]:
    """A skip of rank 2 holds one value for each channel of each example."""
    decline_if(not node["channels_last"], "ORT defines its sum only for channels-last data")
    skip = node.input(3)
    skip = op("Unsqueeze", skip, [1, 2]) if op.rank(skip) == 2 else skip
    total = plus(node.x, skip, node.optional(4))
    return [_group_norm(op, node, total), total]


RECORDS = (
    Record(
        "SimplifiedLayerNormalization",
        Trait.FUSED | _NORM,
        parameters={1: "scale"},
        decomposition=lambda op, node: _rms_norm(op, node, node.x, node.input(1), node["axis"]),
        reference=normalization.rms_norm,
    ),
    fused(
        "SkipLayerNormalization",
        _NORM,
        parameters=_TERMS | {2: "scale", 3: "shift", 4: "bias"},
        decomposition=_skip_layer_norm,
        reference=normalization.skip_layer_norm,
    ),
    fused(
        "SkipSimplifiedLayerNormalization",
        _NORM,
        parameters=_TERMS | {2: "scale", 3: "bias"},
        decomposition=_skip_rms_norm,
        reference=normalization.skip_rms_norm,
    ),
    fused(
        "EmbedLayerNormalization",
        Trait.FAST_IN_ORT,
        parameters=dict.fromkeys((2, 3, 4), "embedding") | {5: "scale", 6: "shift"},
        decomposition=_embed_layer_norm,
        reference=normalization.embed_layer_norm,
    ),
    fused(
        "GroupNorm",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift"},
        decomposition=lambda op, node: _group_norm(op, node, node.x),
        reference=normalization.group_norm,
    ),
    fused(
        "SkipGroupNorm",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift", 3: "bias", 4: "bias"},
        decomposition=_skip_group_norm,
        reference=normalization.skip_group_norm,
    ),
)
