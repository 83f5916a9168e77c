"""Operators that pick elements by index or by label. onnx.reference loops over the elements."""

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.normalization import log_softmax

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mean": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def element_places(call: Call) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(call.input(1).shape, sparse=True))
    places[call.attributes["axis"]] = call.input(1)
    return tuple(places)


def slice_places(call: Call) -> tuple[Array, ...]:
    indices = call.input(1)
    batch = np.indices(indices.shape[:-1], sparse=True)[: call.attributes.get("batch_dims", 0)]
    return (*batch, *np.moveaxis(indices, -1, 0))


def _scattered(call: Call, places: tuple[Array, ...]) -> list[Array]:
    y, reduction = call.x.copy(), call.attributes.get("reduction", "none")
    if reduction == "none":
        y[places] = call.input(2)
    else:
        _REDUCTIONS[reduction].at(y, places, call.input(2))
    if reduction == "mean":
        counts = np.ones(y.shape, np.int64)
        np.add.at(counts, places, 1)
        y = y / counts if y.dtype.kind == "f" else (y // counts).astype(y.dtype)
    return [y]


def one_hot(call: Call) -> list[Array]:
    axis, depth = call.attributes["axis"] % (call.x.ndim + 1), int(call.input(1).item())
    labels = call.x.astype(np.int64)
    hits = np.where(labels < 0, labels + depth, labels)[..., None] == np.arange(depth)
    return [call.input(2)[np.moveaxis(hits, -1, axis).astype(np.int64)]]


def _likelihood(call: Call, logs: Array) -> Array:
    counted = call.input(1) != call.attributes.get("ignore_index")
    labels, by_class = np.where(counted, call.input(1), 0), call.optional(2)
    weights = np.where(counted, 1.0 if by_class is None else by_class[labels], 0)
    losses = np.where(counted, -np.take_along_axis(logs, labels[:, None], 1)[:, 0] * weights, 0)
    if call.attributes["reduction"] == "none":
        return losses
    return np.asarray(
        losses.sum() / (weights.sum() if call.attributes["reduction"] == "mean" else 1)
    )


def cross_entropy(call: Call) -> list[Array]:
    logs = log_softmax(call.x, 1)
    return [_likelihood(call, logs), logs]


def negative_log_likelihood(call: Call) -> list[Array]:
    return [_likelihood(call, call.x)]


def gather_elements(call: Call) -> list[Array]:
    return [call.x[element_places(call)]]


def gather_slices(call: Call) -> list[Array]:
    return [call.x[slice_places(call)]]


def scatter_elements(call: Call) -> list[Array]:
    return _scattered(call, element_places(call))


def scatter_slices(call: Call) -> list[Array]:
    return _scattered(call, slice_places(call))


def update_cache(call: Call) -> list[Array]:
    axis, starts = call.attributes["axis"] % call.x.ndim, call.optional(2)
    y, update = np.moveaxis(call.x, axis, 1).copy(), np.moveaxis(call.input(1), axis, 1)
    places = np.arange(update.shape[1]) + (0 if starts is None else starts[:, None])
    places = places % y.shape[1] if call.attributes["mode"] == "circular" else places
    y[np.arange(len(y))[:, None], places] = update
    return [np.moveaxis(y, 1, axis)]
