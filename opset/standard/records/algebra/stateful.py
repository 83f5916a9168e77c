"""Layers that carry a state from one run to the next: linear attention and causal convolution."""

import functools
import operator

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import LIBRARY_ERROR, Bound, Evaluation
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.algebra.attention import batch_first
from ortgrad.opset.standard.reference.algebra import attention

_END = 2**63 - 1


def _fixed(op: Builder, value: ir.Value, axis: int, what: str) -> int:
    size = op.sizes(value)[axis]
    if not isinstance(size, int) or not size:
        raise Declined(f"its {what} is not fixed")
    return size


def _linear_attention(op: Builder, node: Node) -> list[ir.Value]:
    """Unrolls the recurrence. Each operand of a step has the axes [batch, heads, rows, columns]."""
    heads, length = node["kv_num_heads"], _fixed(op, node.x, 1, "length")
    width = _fixed(op, node.input(1), 2, "width") // heads

    def steps(packed: ir.Value, *sizes: int) -> list[ir.Value]:
        parts = op.several(length, "Split", packed, [1] * length, axis=1)
        return [op("Reshape", part, [0, *sizes]) for part in parts]

    queries = steps(node.x * (node["scale"] or width**-0.5), heads, -1, width)
    keys, values = steps(node.input(1), heads, -1, 1), steps(node.input(2), heads, 1, -1)
    state, gates, rates = map(node.optional, (3, 4, 5))
    decays = steps(op("Exp", gates), heads, -1, 1) if gates else None
    shares = steps(rates, -1, 1, 1) if rates else None
    results = []
    for at, (query, key, written) in enumerate(zip(queries, keys, values, strict=True)):
        state = state * decays[at] if state and decays else state
        if shares:
            written = shares[at] * (written - op.sum(key * state, [2]) if state else written)
        state = state + key * written if state else key * written
        results.append(op("Reshape", op("MatMul", query, state), [0, 1, -1]))
    assert state is not None
    return [op("Concat", *results, axis=1), state]


def _linear_attention_error(node: Evaluation) -> list[Array]:
    """Carries the norm of the error of each column of the state through the steps.

    A step multiplies a column by (I - β·k·kᵀ)·decay, whose norm is at most 1 in a trained model. A
    bound on each element would grow with every step instead.
    """

    def norm(columns: Array) -> Array:
        return np.asarray(np.linalg.norm(columns, axis=2, keepdims=True))

    call, y = node.call, np.zeros(node.outputs[0].shape)
    carried = np.zeros_like(norm(attention.first_state(call)))
    for at, token in enumerate(attention.tokens(call)):
        key, product = norm(token.key), (token.key.shape[2] + 2) * UNIT_ROUNDOFF
        carried = carried * token.decay.max(2, keepdims=True)
        if call.optional(4) is not None:
            carried = carried + (LIBRARY_ERROR + UNIT_ROUNDOFF) * norm(token.kept)
        if token.rate is not None:
            read = np.abs(token.key).swapaxes(2, 3) @ np.abs(token.kept)
            carried = carried * np.maximum(1, np.abs(1 - token.rate * key**2))
            carried = carried + key * np.abs(token.rate) * product * read
        carried = carried + UNIT_ROUNDOFF * (3 * key * np.abs(token.written) + norm(token.state))
        own = product * (np.abs(token.queries) @ np.abs(token.state))
        reach = np.linalg.norm(token.queries, axis=3, keepdims=True) * carried
        y[:, at] = (own + reach).reshape(len(y), -1)
    return [y, carried]


def _causal_convolution(op: Builder, node: Node) -> list[ir.Value]:
    x, filters, bias, past = node.x, node.input(1), node.optional(2), node.optional(3)
    count = _fixed(op, filters, 2, "kernel size")
    whole = op("Concat", past, x, axis=2) if past else op("Pad", x, [count - 1, 0], None, [2])
    taps = op.several(count, "Split", op("Squeeze", filters, [1]), [1] * count, axis=1)
    terms = (
        op("Slice", whole, [at], [at + 1 - count or _END], [2]) * tap for at, tap in enumerate(taps)
    )
    y = functools.reduce(operator.add, terms)
    y = y + op("Unsqueeze", bias, [1]) if bias else y
    y = y if node["activation"] == "none" else y * op("Sigmoid", y)
    return [y, op("Slice", whole, op.shape(x, [2]), [_END], [2])]


RECORDS = (
    Record(
        "LinearAttention",
        Trait.FAST_IN_ORT,
        mixes=batch_first((3,), (3,), (3,), (4,), (3,), (3,)),
        decomposition=_linear_attention,
        reference=attention.linear_attention,
        bound=Bound(_linear_attention_error, None),
        example=dict.fromkeys(("query", "key", "value"), (2, 3, 4))
        | {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"},
    ),
    Record(
        "CausalConvWithState",
        Trait.ROUNDS_INSIDE,
        parameters={1: "weight", 2: "bias"},
        mixes=batch_first((3,), (), (), (3,)),
        decomposition=_causal_convolution,
        reference=attention.causal_convolution,
        example={"input": (2, 4, 5), "weight": (4, 1, 3)},
    ),
)
