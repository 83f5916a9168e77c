"""ORT's attention operators, as its CPU kernels compute them.

Split into heads, an array has the axes (batch, head, position, feature).
"""

from typing import Any

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Arguments, Call
from ortgrad.opset.standard.reference.algebra.attention import by_head
from ortgrad.opset.standard.reference.contrib.activations import plus
from ortgrad.opset.standard.reference.normalization import softmax

# A mask adds this to the score of a padded key, unless the node gives another value.
MASK_FILTER_VALUE = -10000.0
# A causal mask always adds this.
LOWEST = float(np.finfo(np.float32).min)


def _merge(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3])


def _scores(call: Call, q: Array, k: Array) -> Array:
    return np.asarray(
        q @ k.swapaxes(-1, -2) * (call.attributes.get("scale") or q.shape[-1] ** -0.5)
    )


def _visible(mask: Array, batch: int, keys: int) -> Array:
    """Returns the keys that each query sees. A list holds the ends, and perhaps then the starts."""
    require(mask.ndim < 4, "ORT's CPU kernel takes no mask of rank 4")
    if mask.ndim > 1:
        return mask[:, None] > 0 if mask.ndim == 3 else mask[:, None, None] > 0
    starts = mask[batch:] if len(mask) == 2 * batch else np.zeros(batch)
    at = np.arange(keys)
    return np.asarray((starts[:, None] <= at) & (at < mask[:batch, None]))[:, None, None]


def _attend(call: Call, heads: list[Array], mask: Array | None, past: Any) -> list[Array]:
    q, k, v = heads
    if past is not None:
        k, v = np.concatenate([past[0], k], 2), np.concatenate([past[1], v], 2)
    terms = np.zeros((len(q), 1, q.shape[2], k.shape[2]))
    if mask is not None:
        filler = call.attributes.get("mask_filter_value", MASK_FILTER_VALUE)
        terms += np.where(_visible(mask, len(q), k.shape[2]), 0, filler)
    if call.attributes["unidirectional"]:
        later = ~np.tri(*terms.shape[2:], k.shape[2] - heads[1].shape[2], dtype=bool)
        later[-1:] = False
        terms[:, :, later] = LOWEST
    scores = plus(_scores(call, q, k), call.optional(5), terms)
    return [_merge(softmax(scores, -1) @ v), k, v, scores]


def attention(call: Call) -> list[Array]:
    given = call.attributes
    require(not given.get("do_rotary"), "ORT's CPU kernel has no rotary embedding")
    require(not given.get("past_present_share_buffer"), "its past and present share a buffer")
    projected = plus(call.x @ call.input(1), call.optional(2))
    widths = given.get("qkv_hidden_sizes")
    thirds = np.split(projected, np.cumsum(widths[:2]) if widths else 3, axis=2)
    heads = [by_head(each, given["num_heads"]) for each in thirds]
    y, k, v, _ = _attend(call, heads, call.optional(3), call.optional(4))
    return [y, np.stack([k, v])] if call.outputs > 1 else [y]


def multi_head_attention(call: Call) -> list[Array]:
    require(all(each is None for each in call.inputs[8:]), "its past and present share a buffer")
    heads: list[Array] = []
    for array in (each for each in call.inputs[:3] if each is not None):
        if array.ndim == 5:
            heads += list(array.transpose(3, 0, 2, 1, 4))
        else:
            heads.append(by_head(array, call.attributes["num_heads"]) if array.ndim == 3 else array)
    if (bias := call.optional(3)) is not None:
        width, key = heads[0].shape[1] * heads[0].shape[3], call.optional(1)
        cached = key is not None and key.ndim == 4
        for index, part in enumerate(np.split(bias, [width, 2 * width])[: 1 if cached else 3]):
            heads[index] = heads[index] + part.reshape(heads[index].shape[1], 1, -1)
    past = None if call.optional(6) is None else call.inputs[6:8]
    require(past is None or call.outputs > 1, "ORT ignores a past that has no present")
    return _attend(call, heads, call.optional(4), past)


def _rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Takes pairs of features as complex numbers, and multiplies them by cos + i·sin."""
    pairs, y = cos.shape[-1], x.copy()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin)
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y


def rotary_embedding(call: Call) -> list[Array]:
    x, places, given = call.x, call.input(1), call.attributes
    pairs = given.get("rotary_embedding_dim", 0) // 2 or call.input(2).shape[1]
    if x.ndim == 3:
        x = by_head(x, given.get("num_heads") or x.shape[2] // (2 * pairs))
    if places.ndim < 2:
        places = places.item() + np.arange(x.shape[2])[None]
    cos, sin = (call.input(index)[places[:, None], :pairs] for index in (2, 3))
    y = _rotated(x, cos, sin, bool(given.get("interleaved")))
    return [_merge(y) if call.x.ndim == 3 else y]


def unsupported_form(node: Arguments[Any]) -> str | None:
    """Names what a GroupQueryAttention uses that neither its reference nor its parts cover."""
    if any(each is not None for each in node.inputs[12:]):
        return "a quantised cache, normalised heads or padded chunks"
    if node.attributes.get("sliding_window_cache"):
        return "a cache that holds only its window"
    return "its scores as an output" if node.attributes.get("qk_output") else None


def group_query_attention(call: Call) -> list[Array]:
    form, given = unsupported_form(call), call.attributes
    require(form is None, f"it has {form}")
    heads, groups = given["num_heads"], given["kv_num_heads"]
    if call.optional(1) is None:
        q, k, v = np.split(by_head(call.x, heads + 2 * groups), [heads, heads + groups], axis=1)
    else:
        q, k, v = (
            by_head(call.x, heads),
            by_head(call.input(1), groups),
            by_head(call.input(2), groups),
        )
    count, longest, totals = q.shape[2], call.input(6).item(), call.input(5).ravel() + 1
    earlier = np.zeros_like(totals) if count == longest else totals - count
    places = earlier[:, None] + np.arange(count)

    if given.get("do_rotary"):
        ids = call.optional(9)
        angles = places if ids is None else ids.flat[0] + places if count == longest else ids
        cos, sin = call.input(7)[angles[:, None]], call.input(8)[angles[:, None]]
        q, k = (_rotated(x, cos, sin, bool(given.get("rotary_interleaved"))) for x in (q, k))

    keys = _cache(call.optional(3), k, earlier, longest)
    values = _cache(call.optional(4), v, earlier, longest)
    k, v = (np.repeat(each[:, :, :longest], heads // groups, axis=1) for each in (keys, values))
    scores = _scores(call, q, k)
    if cap := given.get("softcap"):
        scores = cap * np.tanh(scores / cap)
    if (bias := call.optional(10)) is not None:
        scores = scores + bias[..., :longest]

    age = places[:, None, :, None] - np.arange(longest)
    visible = np.arange(longest) < totals[:, None, None, None]
    if given.get("causal", 1):
        visible = visible & (age >= 0)
    if (window := given["local_window_size"]) >= 0:
        is_defined = count <= window or (totals >= count).all()
        require(is_defined, "ORT's kernels differ on the window of a query that is padding")
        visible = visible & (age < window)
    sink = call.optional(11)
    if sink is None:
        sink = np.full(heads, 0.0 if given["smooth_softmax"] == 1 else -np.inf)
    scores = np.where(visible, scores, -np.inf)
    total = np.logaddexp(np.logaddexp.reduce(scores, axis=-1, keepdims=True), sink[:, None, None])
    return [_merge(np.exp(scores - total) @ v), keys, values]


def _cache(past: Array | None, new: Array, earlier: Array, longest: int) -> Array:
    room = longest if past is None else max(longest, past.shape[2])
    present = np.zeros((*new.shape[:2], room, new.shape[3]))
    for example, start in enumerate(earlier):
        if past is not None:
            present[example, :, :start] = past[example, :, :start]
        present[example, :, start : start + new.shape[2]] = new[example]
    return present
