"""Fourier transforms, window functions and the mel filter bank."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, decline_if
from ortgrad.opset.core.numerics import DEVIATIONS, UNIT_ROUNDOFF, Array, is_float, widen
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing, ties
from ortgrad.opset.standard.bounds import (
    LIBRARY_ERROR,
    Bound,
    Errors,
    Evaluation,
    Observed,
    Outcome,
)
from ortgrad.opset.standard.call import Call, Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference.algebra import signal
from ortgrad.opset.standard.reference.algebra.signal import Transform

_FIRST_OPSET_WITH_AXIS_INPUT = 20
# One stage of an FFT: three roundings of a twiddle factor's angle, which is up to 2π, and five of
# its sine and of the butterfly.
_STAGE_ERROR = (3 * 2 * math.pi + 5) * UNIT_ROUNDOFF


def _dft(op: Builder, node: Node, x: ir.Value, axis: int, **attributes: int) -> ir.Value:
    if node.opset < _FIRST_OPSET_WITH_AXIS_INPUT:
        return op("DFT", x, axis=axis, **attributes)
    return op("DFT", x, None, axis, **attributes)


def _fitted(op: Builder, x: ir.Value, axis: int, size: ir.Value) -> ir.Value:
    """Cuts a tensor to `size` along an axis, or fills it up with zeros."""
    x = op("Slice", x, [0], size, [axis])
    return op("Pad", x, op.concat([0], size - op.shape(x, [axis])), None, [axis])


def _dft_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Applies the adjoint, which is the opposite transform with the scale of this one."""
    given, length = node.optional(2), node.optional(1)
    axes = op.integers(given) if given else [-2 if node["axis"] is None else node["axis"]]
    if axes is None:
        raise InputError("it has no gradient, as its axis is not a constant")
    axis = axes[0] % op.rank(node.x)
    if node["onesided"] and not node["inverse"]:
        whole = op("Reshape", op.cast(length, ir.DataType.INT64), [1]) if length else None
        dy = _fitted(op, dy, axis, whole or op.shape(node.x, [axis]))
    count = op.count(dy, [axis])
    if not node["inverse"]:
        dx = _dft(op, node, dy, axis, inverse=1) * count
    elif not node["onesided"]:
        dx = _dft(op, node, dy, axis) / count
    else:  # Each bin also stands for its mirror image, unless it is its own.
        dx = _dft(op, node, dy, axis, onesided=1) / count
        bins = op("Range", 0, op("Squeeze", op.shape(dx, [axis])), 1)
        bins = op("Reshape", bins, [-1] + [1] * (op.rank(node.x) - 1 - axis))
        dx = op("Where", op("Equal", op("Mod", bins * 2, op.shape(dy, [axis])), 0), dx, dx * 2.0)
    dx = op("Slice", dx, [0], op.shape(node.x, [-1]), [-1])
    return [_fitted(op, dx, axis, op.shape(node.x, [axis]))]


def _norms(transform: Transform, x: Array) -> tuple[Array, Array]:
    """Returns the L1 and L2 norm of each signal, times the largest weight of its elements."""
    sizes = np.linalg.norm(x, axis=-1, keepdims=True)
    sizes = sizes * ((1 + transform.onesided) / transform.length if transform.inverse else 1)
    total = sizes.sum(transform.axis, keepdims=True)
    return total, np.linalg.norm(sizes, axis=transform.axis, keepdims=True)


def _dft_error(node: Evaluation) -> list[Array]:
    """Bounds an FFT, and for a length that is no power of two, Bluestein's algorithm.

    An error in a factor either differs among the terms, and then acts on their L2 norm, or is
    shared, and then acts on the largest result. Bluestein's takes three longer FFTs, and
    multiplies by three chirps, whose angles reach π times the length.
    """
    transform = Transform.of(node.call)
    total, norm = _norms(transform, widen(node.x))
    sizes = np.linalg.norm(widen(node.outputs[0]), axis=-1, keepdims=True)
    peak = sizes.max(transform.axis, keepdims=True, initial=0)
    stages, chirp = max(math.log2(transform.length), 1), 0.0
    if transform.length.bit_count() > 1:
        stages, chirp = 3 * (stages + 2), math.pi * transform.length * UNIT_ROUNDOFF
    apart = DEVIATIONS * math.hypot(math.sqrt(stages) * _STAGE_ERROR, math.sqrt(2) * chirp) * norm
    shared = (stages * _STAGE_ERROR + 4 * chirp) * peak
    worst = (stages * _STAGE_ERROR + 3 * 4 * chirp) * total
    return [np.minimum(worst, apart + shared)]


def _dft_spread(node: Evaluation, errors: Errors) -> list[Array]:
    total, norm = _norms(Transform.of(node.call), np.broadcast_to(errors[0], node.x.shape))
    return [np.minimum(total, DEVIATIONS * norm)]


def _stft(op: Builder, node: Node) -> ir.Value:
    x = op("Unsqueeze", node.x, [2]) if op.rank(node.x) == 2 else node.x
    window, given, end = node.optional(2), node.optional(3), op("Squeeze", op.shape(x, [1]))
    length = op.shape(window, [0]) if window else op.cast(given or end, ir.DataType.INT64)
    length, step = op("Squeeze", length), op("Squeeze", op.cast(node.input(1), ir.DataType.INT64))
    starts = op("Unsqueeze", op("Range", 0, end - length + 1, step), [1])
    frames = op("Gather", x, starts + op("Range", 0, length, 1), axis=1)
    frames = frames * op("Unsqueeze", window, [1]) if window else frames
    if not node["onesided"] or op.sizes(x)[2] == 1:
        return _dft(op, node, frames, 2, onesided=node["onesided"])
    return op("Slice", _dft(op, node, frames, 2), [0], op("Unsqueeze", length / 2 + 1, [0]), [2])


def _in_output_type(values: Array, call: Call) -> Array:
    dtype = ir.DataType(call.attributes["output_datatype"]).numpy()
    return values if is_float(dtype) else values.astype(dtype)


def _window(name: str, weights: Callable[[Call], tuple[float, ...]]) -> Record:
    def decide(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
        """Allows each cosine its library's error, and four roundings of its angle."""
        decline_if(bool(errors), "its size is in doubt")
        real, y = signal.cosine_window(node.call, *weights(node.call)), node.outputs[0]
        terms = enumerate(map(abs, weights(node.call)))
        error = np.array(sum(w * (LIBRARY_ERROR + 8 * np.pi * k * UNIT_ROUNDOFF) for k, w in terms))
        if is_float(y.dtype):
            return [Outcome(y, error)]
        return [ties.stepped(lambda each: each.astype(y.dtype), real, error, observed.get(0))]

    return Record(
        name,
        Trait.GENERATES,
        reference=lambda call: [_in_output_type(signal.cosine_window(call, *weights(call)), call)],
        bound=Bound(decide=decide),
    )


def _hamming(call: Call) -> tuple[float, float]:
    return call.attributes.get("alpha", 25 / 46), -call.attributes.get("beta", 21 / 46)


def _decide_mel(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """Each corner of a triangle is floored to a bin, so one that is nearly whole is a tie."""
    call, y, got = node.call, node.outputs[0], observed.get(0)
    decline_if(any(each.any() for each in errors.values()), "its frequencies are in doubt")
    if got is not None and got.shape == y.shape:
        # A corner is an exponential, less that of 0 Hz, of a logarithm.
        edges, offset = signal.mel_edges(call), 700 * (call.input(1) + 1) / call.input(2)
        margin = 2 * LIBRARY_ERROR * (edges + offset) * (1 + np.log1p(edges / offset))
        ends = np.floor(np.maximum(edges - margin, 0)), np.floor(edges + margin)
        for left, centre, right in itertools.product(ends, repeat=3):
            other = signal.triangles(len(y), left[:-2], centre[1:-1], right[2:])
            other = _in_output_type(other, call)
            closer = np.abs(widen(other) - widen(got)).sum(0) < np.abs(widen(y) - widen(got)).sum(0)
            y = np.where(closer, other, y)
    return [Outcome(y, 2 * UNIT_ROUNDOFF * np.abs(y) if is_float(y.dtype) else None)]


RECORDS = (
    Record(
        "DFT",
        Trait.STAYS_WIDE | Trait.SPREADS_NAN,
        data=1,
        gradient=_dft_gradient,
        reference=signal.dft,
        bound=Bound(_dft_error, _dft_spread),
        example={"input": (2, 8, 2)},
    ),
    Record(
        "STFT",
        Trait.STAYS_WIDE | Trait.SPREADS_NAN | Trait.FAST_IN_ORT,
        mixes=mixing.all_but_batch,
        decomposition=_stft,
        reference=signal.stft,
        example={"signal": (2, 16, 1), "frame_step": np.array(4), "window": (8,)},
    ),
    _window("HannWindow", lambda call: (0.5, -0.5)),
    _window("HammingWindow", _hamming),
    _window("BlackmanWindow", lambda call: (0.42, -0.5, 0.08)),
    Record(
        "MelWeightMatrix",
        Trait.GENERATES,
        reference=lambda call: [_in_output_type(signal.mel_weights(call), call)],
        bound=Bound(decide=_decide_mel),
    ),
)
