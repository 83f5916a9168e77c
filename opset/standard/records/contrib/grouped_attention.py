"""GroupQueryAttention: causal attention in which several heads share a cache of keys and values.

Each sequence has a length of its own. In a prompt, which has no past, it is padded at the end.
Later, its new tokens are its last.
"""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.records.contrib.attention import (
    INT64,
    merge_heads,
    rotated,
    scaled_scores,
    split_heads,
)
from ortgrad.opset.standard.records.contrib.parts import fixed_size, fused, length, plus, positions
from ortgrad.opset.standard.reference.contrib import attention
from ortgrad.opset.standard.reference.contrib.attention import LOWEST, unsupported_form


def _heads(op: Builder, node: Node) -> list[ir.Value]:
    """Returns the queries, keys and values, which may come side by side in the first input."""
    counts = [node["num_heads"], node["kv_num_heads"], node["kv_num_heads"]]
    if node.optional(1) is None:
        return op.several(3, "Split", split_heads(op, node.x, sum(counts)), counts, axis=1)
    return [split_heads(op, node.input(index), count) for index, count in enumerate(counts)]


def _cache(
    op: Builder, past: ir.Value | None, new: ir.Value, slots: ir.Value, earlier: ir.Value
) -> ir.Value:
    """Returns each sequence's `earlier` tokens of the past, then the new ones, and then zeros."""
    stored, count = op.value(0) if past is None else length(op, past, 2), length(op, new, 2)
    zeros = op("Expand", 0.0, op.concat(op.shape(new, [0, 1]), [1], op.shape(new, [3])))
    pool = op("Concat", *filter(None, (past, new, zeros)), axis=2)
    age = slots - earlier
    later = op("Where", op("Less", age, count), age, count) + stored
    sources = op("Unsqueeze", op("Where", op("Less", age, 0), slots, later), [1, 3])
    shape = op.concat(op.shape(new, [0, 1]), op.shape(slots), op.shape(new, [3]))
    return op("GatherElements", pool, op("Expand", sources, shape), axis=2)


def _visible(
    op: Builder, node: Node, slots: ir.Value, places: ir.Value, totals: ir.Value
) -> ir.Value:
    """Marks the slots that each query sees, with the axes (batch, 1, query, slot)."""
    places, totals = (op("Unsqueeze", each, [1, 3]) for each in (places, totals))
    visible = op("Less", slots, totals)
    if node["causal"] != 0:
        visible = op("And", visible, op("Less", slots, places + 1))
    if node["local_window_size"] >= 0:
        visible = op("And", visible, op("Greater", slots, places - node["local_window_size"]))
    return visible


def _weights(op: Builder, node: Node, scores: ir.Value) -> ir.Value:
    """Takes the softmax. A sink is one more score in each row, whose weight goes to no value."""
    sink = node.optional(11)
    if sink is None and node["smooth_softmax"] != 1:
        return op("Softmax", scores, axis=-1)
    column = op("Unsqueeze", sink, [1, 2]) if sink else 0.0
    column = op("Expand", column, op.concat(op.shape(scores, [0, 1, 2]), [1]))
    weights = op("Softmax", op("Concat", scores, column, axis=3), axis=-1)
    return op("Gather", weights, positions(op, scores, 3), axis=3)


def _group_query_attention(op: Builder, node: Node) -> list[ir.Value]:
    form = unsupported_form(node)
    decline_if(form is not None, f"it has {form}")
    q, k, v = _heads(op, node)
    count, rows = length(op, q, 2), positions(op, q, 2)
    totals = op("Reshape", op.cast(node.input(5), INT64) + 1, op.concat(op.shape(q, [0]), [1]))
    longest = op("Gather", op("Reshape", op.cast(node.input(6), INT64), [1]), 0)
    is_prompt = op("Equal", longest, count)
    earlier = op("Where", is_prompt, 0, totals - count)
    places = earlier + rows

    if node["do_rotary"]:
        given, tables = node.optional(9), [node.input(7), node.input(8)]
        first = given and op("Gather", op("Reshape", given, [-1]), [0])
        angles = op("Where", is_prompt, first + rows, given) if first else places
        q, k = (rotated(op, x, angles, tables, bool(node["rotary_interleaved"])) for x in (q, k))

    past_key, past_value = node.optional(3), node.optional(4)
    room = longest if past_key is None else length(op, past_key, 2)
    slots = op("Range", 0, op("Where", op("Less", room, longest), longest, room), 1)
    keys, values = (
        _cache(op, past_key, k, slots, earlier),
        _cache(op, past_value, v, slots, earlier),
    )

    share = fixed_size(op, q, 1) // node["kv_num_heads"]
    owners = [head // share for head in range(node["num_heads"])]
    scores = scaled_scores(op, node, q, op("Gather", keys, owners, axis=1))
    if cap := node["softcap"]:
        scores = op("Tanh", scores / cap) * cap
    if bias := node.optional(10):  # It need not cover the slots that no sequence fills.
        bias = op("Gather", bias, op("Where", op("Less", slots, longest), slots, 0), axis=3)
    visible = _visible(op, node, slots, places, totals)
    weights = _weights(op, node, op("Where", visible, plus(scores, bias), LOWEST))
    return [
        merge_heads(op, op("MatMul", weights, op("Gather", values, owners, axis=1))),
        keys,
        values,
    ]


RECORDS = (
    fused(
        "GroupQueryAttention",
        Trait.FAST_IN_ORT,
        parameters={10: "bias", 11: "bias"},
        decomposition=_group_query_attention,
        reference=attention.group_query_attention,
    ),
)
