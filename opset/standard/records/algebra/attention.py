"""Scaled dot-product attention, and rotary position embeddings."""

import functools
import math
from collections.abc import Collection

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.mixing import MixingRule
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference.algebra import attention
from ortgrad.opset.standard.shape_rules import Inputs, Shapes

_END = 2**63 - 1
_SWAPS_HEADS = [0, 2, 1, 3]


def batch_first(*ranks: Collection[int]) -> MixingRule:
    """Returns the rule of an operator that keeps apart only the rows of its inputs' first axis.

    `ranks` lists, for each input, the ranks at which that axis is the batch.
    """

    def mixes(attributes: Attributes, inputs: Inputs, index: int) -> Collection[int]:
        batched = {
            at: each.shape[0]
            for at, (each, own) in enumerate(zip(inputs, ranks, strict=False))
            if each and len(each.shape) in own
        }
        paired = index in batched and len(set(batched.values()) - {1}) <= 1
        return range(paired, len(inputs[index].shape))

    return mixes


def unpacked(op: Builder, x: ir.Value, heads: int | None) -> ir.Value:
    """Turns [batch, length, heads · width] into [batch, length, heads, width]."""
    decline_if(not heads, "it does not say how many heads it has")
    sizes = op.concat(op.shape(x, [0, 1]), [heads or 1], op.shape(x, [2]) / (heads or 1))
    return op("Reshape", x, sizes, allowzero=1)


def _shapes(attributes: Attributes, inputs: Inputs) -> Shapes:
    """ONNX's own inference gives 0 for a width that is dynamic."""
    q, k, v = (each.shape for each in inputs[:3])
    is_packed = len(q) == 3
    if is_packed:
        heads = (attributes["q_num_heads"], *[attributes["kv_num_heads"]] * 2)
        q, k, v = ((b, n, s, w // n) for (b, s, w), n in zip((q, k, v), heads, strict=True))
    keys = k[2] + (inputs[4].shape[2] if inputs[4:] and inputs[4] else 0)
    y = (q[0], q[2], q[1] * v[3]) if is_packed else (*q[:3], v[3])
    return [y, (*k[:2], keys, k[3]), (*v[:2], keys, v[3]), (*q[:3], keys)]


def _places(op: Builder, x: ir.Value) -> ir.Value:
    return op("Range", 0, op("Squeeze", op.shape(x, [2])), 1)


def _visible(op: Builder, node: Node, q: ir.Value, k: ir.Value) -> ir.Value | None:
    """Marks the keys that each query sees by position, or returns None if it sees them all."""
    left, right = (node.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right, past, lengths = 0 if node["is_causal"] else right, node.optional(4), node.optional(6)
    if left < 0 and right < 0 and not lengths:
        return None
    key, place, tests = _places(op, k), op("Unsqueeze", _places(op, q), [1]), []
    if past:
        place = place + op.shape(past, [2])
    if lengths:
        lengths = op("Reshape", lengths, [-1, 1, 1, 1])
        place = place + (lengths - op.shape(q, [2]))
        tests.append(op("Less", key, lengths))
    if left >= 0:
        tests.append(op("GreaterOrEqual", key, place - left))
    if right >= 0:
        tests.append(op("LessOrEqual", key, place + right))
    return functools.reduce(functools.partial(op, "And"), tests)


def _bias(op: Builder, node: Node, q: ir.Value, k: ir.Value) -> ir.Value | None:
    """Returns what is added to the scores, which is -Inf for a key that a query does not see."""
    mask, visible = node.optional(3), _visible(op, node, q, k)
    if mask and op.known(mask).dtype == ir.DataType.BOOL:
        mask = op("Where", mask, 0.0, -math.inf)
    if mask and op.sizes(mask)[-1] != op.sizes(k)[2]:
        missing = op.shape(k, [2]) - op.shape(mask, [-1])
        mask = op("Pad", mask, op.concat([0], missing), -math.inf, [-1])
    return op("Where", visible, mask or 0.0, -math.inf) if visible else mask


def _by_group(op: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiplies each head of A by the head of B that it shares, without repeating B."""
    if op.sizes(a)[1] == op.sizes(b)[1]:
        return op("MatMul", a, b)
    rows = op.shape(a, [1]) / op.shape(b, [1]) * op.shape(a, [2])
    stacked = op.concat(op.shape(a, [0]), op.shape(b, [1]), rows, op.shape(a, [3]))
    y = op("MatMul", op("Reshape", a, stacked, allowzero=1), b)
    return op("Reshape", y, op.concat(op.shape(a, [0, 1, 2]), op.shape(b, [3])), allowzero=1)


def _attention(op: Builder, node: Node) -> list[ir.Value]:
    (q, k, v), is_packed = map(node.input, range(3)), op.rank(node.x) == 3
    if is_packed:
        heads = (node["q_num_heads"], node["kv_num_heads"], node["kv_num_heads"])
        parts = map(functools.partial(unpacked, op), (q, k, v), heads)
        q, k, v = (op.transpose(each, _SWAPS_HEADS) for each in parts)
    if node.optional(4):
        k, v = op("Concat", node.input(4), k, axis=2), op("Concat", node.input(5), v, axis=2)
    width = op.count(q, [3])
    scale = node["scale"]
    if scale is None:
        scale = width**-0.5 if isinstance(width, float) else 1.0 / op("Sqrt", width)
    raw = _by_group(op, q * scale, op.transpose(k, [0, 1, 3, 2]))
    capped = op("Tanh", raw / node["softcap"]) * node["softcap"] if node["softcap"] > 0 else raw
    bias = _bias(op, node, q, k)
    biased = capped + bias if bias else capped
    if bias and (node.optional(3) or node.optional(6) or "left_window_size" in node.attributes):
        # A query that sees no key gives zeros. Softmax must not get its row, which would be NaN.
        blind = op("Equal", op("ReduceMax", bias, [-1]), -math.inf)
        weights = op("Where", blind, 0.0, op("Softmax", op("Where", blind, 0.0, biased), axis=-1))
    else:
        weights = op("Softmax", biased, axis=-1)
    y = _by_group(op, weights, v)
    if is_packed:
        sizes = op.concat(op.shape(node.x, [0, 1]), op.shape(y, [1]) * op.shape(y, [3]))
        y = op("Reshape", op.transpose(y, _SWAPS_HEADS), sizes, allowzero=1)
    others = (k, v, (raw, capped, biased, weights)[node["qk_matmul_output_mode"]])
    return [y, *(op("Identity", each) for each in others[: len(node.outputs) - 1])]


def _rotary_embedding(op: Builder, node: Node) -> ir.Value:
    is_packed, positions = op.rank(node.x) == 3, node.optional(3)
    x = unpacked(op, node.x, node["num_heads"]) if is_packed else node.x
    tables = (op("Gather", each, positions) if positions else each for each in node.inputs[1:3])
    cos, sin = (op("Unsqueeze", each, [2 if is_packed else 1]) for each in tables)
    half, partly = op.shape(cos, [3]), node["rotary_embedding_dim"]
    turned = op("Slice", x, [0], [partly], [3]) if partly else x
    # The two members of each pair lie along an axis of their own.
    axis, sizes = (4, (half, [2])) if node["interleaved"] else (3, ([2], half))
    pairs = op("Reshape", turned, op.concat(op.shape(x, [0, 1, 2]), *sizes), allowzero=1)
    a, b = op.several(2, "Split", pairs, [1, 1], axis=axis)
    cos, sin = (op("Unsqueeze", each, [axis]) for each in (cos, sin))
    y = op.reshape_like(op("Concat", a * cos - b * sin, a * sin + b * cos, axis=axis), turned)
    if partly:
        y = op("Concat", y, op("Slice", x, [partly], [_END], [3]), axis=3)
    return op.reshape_like(y, node.x) if is_packed else y


RECORDS = (
    Record(
        "Attention",
        Trait.FAST_IN_ORT | Trait.ROUNDS_INSIDE,
        shape_rule=_shapes,
        mixes=batch_first((3, 4), (3, 4), (3, 4), (4,), (4,), (4,), (1,)),
        decomposition=_attention,
        reference=attention.attention,
    ),
    Record(
        "RotaryEmbedding",
        Trait.FAST_IN_ORT | Trait.ROUNDS_INSIDE,
        shape_rule=shape_rules.like_input,
        mixes=batch_first((3, 4), (3,), (3,), (2,)),
        decomposition=_rotary_embedding,
        example={"cos_cache": (2, 3, 2), "sin_cache": (2, 3, 2)},
    ),
)
