"""Attention and its kin. onnx.reference computes parts of them in float32, or in a narrow type."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


def by_head(packed: Array, heads: int) -> Array:
    """Turns [batch, length, heads · width] into [batch, heads, length, width]."""
    return packed.reshape(*packed.shape[:2], heads, packed.shape[2] // heads).swapaxes(1, 2)


def packed(x: Array) -> Array:
    """Undoes `by_head`."""
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


def _bias(call: Call, queries: int, keys: int) -> Array:
    """Returns what is added to the scores, which is -Inf for a key that a query does not see."""
    mask, past, lengths = call.optional(3), call.optional(4), call.optional(6)
    key, seen = np.arange(keys), np.ones((1, 1, queries, keys), bool)
    place = np.arange(queries)[:, None] + (0 if past is None else past.shape[2])
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        seen, place = seen & (key < lengths), place + lengths - queries
    if call.attributes["is_causal"]:
        seen = seen & (key <= place)
    if (left := call.attributes.get("left_window_size", -1)) >= 0:
        seen = seen & (key >= place - left)
    if (right := call.attributes.get("right_window_size", -1)) >= 0:
        seen = seen & (key <= place + right)
    if mask is None:
        return np.where(seen, 0, -np.inf)
    added = np.full((*mask.shape[:-1], keys), -np.inf)
    added[..., : mask.shape[-1]] = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    return np.where(seen, added, -np.inf)


def attention(call: Call) -> list[Array]:
    (q, k, v), attributes = map(call.input, range(3)), call.attributes
    if q.ndim == 3:
        q = by_head(q, attributes["q_num_heads"])
        k, v = (by_head(each, attributes["kv_num_heads"]) for each in (k, v))
    if call.optional(4) is not None:
        k, v = np.concatenate([call.input(4), k], 2), np.concatenate([call.input(5), v], 2)
    keys, values = (np.repeat(each, q.shape[1] // k.shape[1], 1) for each in (k, v))
    raw = q @ keys.swapaxes(2, 3) * attributes.get("scale", q.shape[3] ** -0.5)
    cap = attributes["softcap"]
    capped = cap * np.tanh(raw / cap) if cap > 0 else raw
    biased = capped + _bias(call, q.shape[2], k.shape[2])
    peak = biased.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(biased - np.where(peak == -np.inf, 0, peak))
    weights = powers / np.where(peak == -np.inf, 1, powers.sum(-1, keepdims=True))
    y = weights @ values
    scores = (raw, capped, biased, weights)[attributes["qk_matmul_output_mode"]]
    return [packed(y) if call.x.ndim == 3 else y, k, v, scores]


@dataclasses.dataclass(frozen=True)
class Token:
    """Holds one step of LinearAttention. Each array has the axes [batch, heads, rows, columns]."""

    queries: Array  # A row for each query head of the group, already scaled.
    key: Array  # A column.
    value: Array  # A row.
    decay: Array  # The factor of each row of the state.
    rate: Array | None  # That of the delta rule.
    kept: Array  # The state after its decay.
    written: Array  # The row that the key's column multiplies.
    state: Array


def first_state(call: Call) -> Array:
    heads, past = call.attributes["kv_num_heads"], call.optional(3)
    widths = (call.input(index).shape[2] // heads for index in (1, 2))
    return np.zeros((len(call.x), heads, *widths)) if past is None else past


def tokens(call: Call) -> Iterator[Token]:
    heads, state = call.attributes["kv_num_heads"], first_state(call)
    batch, _, width, _ = state.shape
    gates, rates = call.optional(4), call.optional(5)
    for at in range(call.x.shape[1]):
        queries = call.x[:, at].reshape(batch, heads, -1, width)
        key = call.input(1)[:, at].reshape(batch, heads, -1, 1)
        value = call.input(2)[:, at].reshape(batch, heads, 1, -1)
        logs = (
            np.zeros((1, 1, 1, 1)) if gates is None else gates[:, at].reshape(batch, heads, -1, 1)
        )
        rate = None if rates is None else rates[:, at, :, None, None]
        kept = state * np.exp(logs)
        written = value if rate is None else rate * (value - key.swapaxes(2, 3) @ kept)
        state = kept + key * written
        scale = call.attributes["scale"] or width**-0.5
        yield Token(queries * scale, key, value, np.exp(logs), rate, kept, written, state)


def linear_attention(call: Call) -> list[Array]:
    state, heads = first_state(call), call.attributes["q_num_heads"]
    y = np.empty((*call.x.shape[:2], heads * state.shape[3]))
    for at, token in enumerate(tokens(call)):
        y[:, at], state = (token.queries @ token.state).reshape(len(y), -1), token.state
    return [y, state]


def causal_convolution(call: Call) -> list[Array]:
    x, taps, bias, past = call.x, call.input(1)[:, 0], call.optional(2), call.optional(3)
    past = np.zeros((*x.shape[:2], taps.shape[1] - 1)) if past is None else past
    whole = np.concatenate([past, x], 2)
    windows = np.lib.stride_tricks.sliding_window_view(whole, taps.shape[1], 2)
    y = np.einsum("bclk,ck->bcl", windows, taps) + (0 if bias is None else bias[:, None])
    return [
        y if call.attributes["activation"] == "none" else y / (1 + np.exp(-y)),
        whole[..., x.shape[2] :],
    ]
