"""ORT's multi-head attention, with and without its projection, and its rotary embedding.

Split into heads, a tensor has the axes (batch, head, position, feature).
"""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.records.contrib.parts import fixed_size, fused, length, plus, positions
from ortgrad.opset.standard.reference.contrib import attention
from ortgrad.opset.standard.reference.contrib.attention import LOWEST, MASK_FILTER_VALUE

INT64 = ir.DataType.INT64
_SWAP_HEADS = [0, 2, 1, 3]
_FIRST_OPSET_WITH_RANGE = 11


def split_heads(op: Builder, x: ir.Value, heads: int) -> ir.Value:
    width = fixed_size(op, x, 2)
    decline_if(heads < 1 or width % heads != 0, "its heads do not divide its width")
    return op.transpose(op("Reshape", x, [0, 0, heads, width // heads]), _SWAP_HEADS)


def merge_heads(op: Builder, x: ir.Value) -> ir.Value:
    width = fixed_size(op, x, 1) * fixed_size(op, x, 3)
    return op("Reshape", op.transpose(x, _SWAP_HEADS), [0, 0, width])


def scaled_scores(op: Builder, node: Node, q: ir.Value, k: ir.Value) -> ir.Value:
    decline_if(node.opset < _FIRST_OPSET_WITH_RANGE, "its opset is too old")
    scale = node["scale"] or 1 / math.sqrt(fixed_size(op, q, 3))
    return op("MatMul", q, op.transpose(k, [0, 1, 3, 2])) * scale


def _between(op: Builder, limits: ir.Value, q: ir.Value, k: ir.Value) -> ir.Value:
    """Marks the keys before each sequence's end. With two limits for each, the starts follow."""
    at = positions(op, k, 2)
    if op.sizes(limits) == op.sizes(q)[:1]:
        return op("Less", at, op("Unsqueeze", limits, [1]))
    batch, examples = length(op, q, 0), op("Unsqueeze", positions(op, q, 0), [1])
    has_starts = op.cast(op("Equal", length(op, limits, 0), batch * 2), INT64)
    starts = op("Gather", limits, examples + batch * has_starts) * has_starts
    before_end = op("Less", at, op("Gather", limits, examples))
    return op("And", before_end, op("Not", op("Less", at, starts)))


def _mask_terms(
    op: Builder, node: Node, mask: ir.Value | None, q: ir.Value, k: ir.Value, past: ir.Value | None
) -> ir.Value | None:
    """Returns what the padding mask and the causal mask add to the scores."""
    terms = None
    if mask is not None:
        rank, mask = op.rank(mask), op.cast(mask, INT64)
        decline_if(rank > 3, "ORT's CPU kernel takes no mask of rank 4")
        visible = _between(op, mask, q, k) if rank == 1 else op("Greater", mask, 0)
        filler = node.attributes.get("mask_filter_value", MASK_FILTER_VALUE)
        terms = op("Where", op("Unsqueeze", visible, [1] if rank == 3 else [1, 2]), 0.0, filler)
    if not node["unidirectional"]:
        return terms
    # The last query sees every key, also if there are more new keys than queries.
    rows = op("Unsqueeze", positions(op, q, 2), [1])
    newest = rows if past is None else rows + length(op, past, 2)
    is_later = op("Greater", positions(op, k, 2), newest)
    hidden = op("And", is_later, op("Less", rows + 1, length(op, q, 2)))
    return op("Where", hidden, LOWEST, terms or 0.0)


def _attend(
    op: Builder,
    node: Node,
    heads: list[ir.Value],
    mask: ir.Value | None,
    past: list[ir.Value],
) -> list[ir.Value]:
    """Returns the result, the keys and values with their past, and the scores."""
    q, k, v = heads
    if past:
        k, v = (op("Concat", *pair, axis=2) for pair in zip(past, (k, v), strict=True))
    terms = _mask_terms(op, node, mask, q, k, past[0] if past else None)
    scores = plus(scaled_scores(op, node, q, k), node.optional(5), terms)
    return [merge_heads(op, op("MatMul", op("Softmax", scores, axis=-1), v)), k, v, scores]


def _attention(op: Builder, node: Node) -> list[ir.Value]:
    """Projects X to queries, keys and values at once. Past and present stack keys on values."""
    decline_if(bool(node["do_rotary"]), "ORT's CPU kernel has no rotary embedding")
    decline_if(bool(node["past_present_share_buffer"]), "its past and present share a buffer")
    widths = list(node["qkv_hidden_sizes"] or [fixed_size(op, node.input(1), 1) // 3] * 3)
    projected = plus(op("MatMul", node.x, node.input(1)), node.optional(2))
    thirds = op.several(3, "Split", projected, widths, axis=2)
    heads = [split_heads(op, each, node["num_heads"]) for each in thirds]
    stack = node.optional(4)
    past = [op("Gather", stack, index) for index in (0, 1)] if stack else []
    y, k, v, _ = _attend(op, node, heads, node.optional(3), past)
    if len(node.outputs) == 1 or not node.outputs[1].name:
        return [y]
    return [y, op("Concat", op("Unsqueeze", k, [0]), op("Unsqueeze", v, [0]), axis=0)]


def _unpacked(op: Builder, packed: ir.Value) -> list[ir.Value]:
    """Splits the axes (batch, position, head, 2 or 3, feature) into tensors of rank 3."""
    width = fixed_size(op, packed, 2) * fixed_size(op, packed, 4)
    parts = (op("Gather", packed, index, axis=3) for index in range(fixed_size(op, packed, 3)))
    return [op("Reshape", part, [0, 0, width]) for part in parts]


def _multi_head_attention(op: Builder, node: Node) -> list[ir.Value]:
    """Keys and values of rank 4 are a cache: they have their heads and their bias already."""
    decline_if(any(node.inputs[8:]), "its past and present share a buffer")
    given = [
        part
        for value in filter(None, node.inputs[:3])
        for part in (_unpacked(op, value) if op.rank(value) == 5 else [value])
    ]
    decline_if(len(given) != 3, "it lacks its keys or values")
    count, bias, start, heads = node["num_heads"], node.optional(3), 0, []
    for value in given:
        if op.rank(value) == 3:
            end = start + fixed_size(op, value, 2)
            value = split_heads(op, plus(value, bias and op("Slice", bias, [start], [end])), count)
            start = end
        heads.append(value)
    past = list(filter(None, node.inputs[6:8]))
    has_present = any(value.name for value in node.outputs[1:3])
    decline_if(bool(past) and not has_present, "ORT ignores a past that has no present")
    return _attend(op, node, heads, node.optional(4), past)


def rotated(
    op: Builder, x: ir.Value, places: ir.Value, tables: list[ir.Value], interleaved: bool
) -> ir.Value:
    """Turns pairs of features of each head. `places` has the axes (batch or 1, position).

    The tables hold cosines and sines. Each feature is scaled by its cosine, and its partner by its
    sine. Features beyond the tables stay as they are.
    """
    pairs, size = fixed_size(op, tables[0], 1), fixed_size(op, x, 3)
    decline_if(2 * pairs > size, "its tables are wider than its heads")
    features = np.arange(2 * pairs)
    angle = features // 2 if interleaved else features % pairs
    partner = features ^ 1 if interleaved else np.roll(features, pairs)
    sign = np.where(partner > features, -1, 1).astype(op.float_type.numpy())
    rows = op("Unsqueeze", places, [1])
    cos, sin = (op("Gather", op("Gather", table, rows), angle, axis=3) for table in tables)
    turning, *rest = (
        [x]
        if 2 * pairs == size
        else op.several(2, "Split", x, [2 * pairs, size - 2 * pairs], axis=3)
    )
    y = turning * cos + op("Gather", turning, partner, axis=3) * op("Mul", sin, sign)
    return op("Concat", y, *rest, axis=3) if rest else y


def _rotary_embedding(op: Builder, node: Node) -> ir.Value:
    """A single position id is the first, and the others count on from it."""
    decline_if(node.opset < _FIRST_OPSET_WITH_RANGE, "its opset is too old")
    x, places, tables = node.x, node.input(1), node.operands()[2:]
    if pairs := (node["rotary_embedding_dim"] or 0) // 2:
        tables = [op("Slice", table, [0], [pairs], [1]) for table in tables]
    if op.rank(x) == 3:
        whole = fixed_size(op, x, 2) // (2 * fixed_size(op, tables[0], 1))
        x = split_heads(op, x, node["num_heads"] or whole)
    if op.rank(places) < 2:
        places = op("Unsqueeze", places + positions(op, x, 2), [0])
    y = rotated(op, x, places, tables, bool(node["interleaved"]))
    return y if x is node.x else merge_heads(op, y)


RECORDS = (
    fused(
        "Attention",
        Trait.FAST_IN_ORT,
        parameters={1: "weight", 2: "bias", 5: "bias"},
        decomposition=_attention,
        reference=attention.attention,
    ),
    fused(
        "MultiHeadAttention",
        Trait.FAST_IN_ORT,
        parameters=dict.fromkeys((0, 1, 2), "embedding") | {3: "bias", 5: "bias"},
        decomposition=_multi_head_attention,
        reference=attention.multi_head_attention,
    ),
    fused(
        "RotaryEmbedding",
        Trait.FAST_IN_ORT,
        shape_rule=shape_rules.like_input,
        decomposition=_rotary_embedding,
        reference=attention.rotary_embedding,
    ),
)
