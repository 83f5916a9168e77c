"""GridSample and AffineGrid over any number of axes. onnx.reference recurses for each element."""

import dataclasses
import itertools

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.standard.bounds import Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.spatial import interpolation
from ortgrad.opset.standard.reference.spatial.interpolation import LINEAR, Filter, Samples

CUBIC_SLOPE = -0.75
# Before opset 20, the modes were bilinear and bicubic.
_FILTERS = {"linear": LINEAR, "cubic": Filter(CUBIC_SLOPE)}
# A base coordinate is stepped out from -1 and scaled, with up to 6 roundings of numbers up to 2.
# Its product with theta, and the sum of up to four such terms, make 4 more.
_AFFINE_ROUNDINGS = 16


def grid_sample(call: Call) -> list[Array]:
    samples, weigh = _samples(call), _filter(call)
    return [np.moveaxis(samples.blended(weigh) if weigh else samples.nearest(), -1, 1)]


def grid_sample_outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    """Bounds a blend. In nearest mode, a place that is halfway between cells may read either."""
    call, y = node.call, node.outputs[0]
    samples, x_error = _samples(call), errors.get(0, np.zeros(()))
    moves = _by_axis(np.broadcast_to(errors.get(1, 0.0), call.input(1).shape))
    doubts = [
        interpolation.place_error(at, size) + move * size / 2
        for at, move, size in zip(samples.places, moves, call.x.shape[2:], strict=True)
    ]
    if weigh := _filter(call):
        return [Outcome(y, np.moveaxis(samples.sizes_and_error(weigh, doubts, x_error)[1], -1, 1))]

    unknown = np.where(interpolation.too_doubtful(doubts), np.inf, 0)[:, None]
    ends = [(at - doubt, at + doubt) for at, doubt in zip(samples.places, doubts, strict=True)]
    choices = []
    for places in (samples.places, *itertools.product(*ends)):
        value, error = (
            np.moveaxis(dataclasses.replace(samples, x=each, places=places).nearest(), -1, 1)
            for each in (call.x, np.broadcast_to(x_error, call.x.shape))
        )
        choices.append(Outcome(value, error + unknown))
    return [interpolation.either(choices, observed.get(0))]


def _filter(call: Call) -> Filter | None:
    return _FILTERS.get(call.attributes["mode"].removeprefix("bi"))


def _by_axis(grid: Array) -> Array:
    """Splits a grid, which names the last axis first."""
    return np.moveaxis(grid, -1, 0)[::-1]


def _samples(call: Call) -> Samples:
    require(call.x.dtype.kind == "f", "ONNX does not say how it rounds to integers")
    # The places -1 and 1 lie this far outside the centres of the first and the last cell.
    margin = 0 if call.attributes["align_corners"] else 0.5
    places = [
        (place + 1) / 2 * (size - 1 + 2 * margin) - margin
        for place, size in zip(_by_axis(call.input(1)), call.x.shape[2:], strict=True)
    ]

    def reflection(cell: Array, size: int) -> tuple[Array, Array | bool]:
        span = size - 1 + 2 * margin
        return (span - margin - np.abs((cell + margin) % (2 * span) - span) if span else cell), True

    paddings = {"zeros": interpolation.zeros, "border": interpolation.border}
    return Samples(call.x, places, paddings.get(call.attributes["padding_mode"], reflection))


def affine_grid(call: Call) -> list[Array]:
    theta, sizes, aligned = call.x, call.input(1).tolist()[2:], call.attributes["align_corners"]
    require(not aligned or 1 not in sizes, "runtimes disagree on where a lone aligned cell lies")
    lines = [(2 * np.arange(size) + 1 - size) / (size - 1 if aligned else size) for size in sizes]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    return [np.moveaxis(np.tensordot(theta, base, (2, -1)), 1, -1)]


def affine_grid_error(node: Evaluation) -> list[Array]:
    return affine_grid_spread(node, {0: _AFFINE_ROUNDINGS * UNIT_ROUNDOFF * np.abs(node.x)})


def affine_grid_spread(node: Evaluation, errors: Errors) -> list[Array]:
    """Adds up the errors in each row of theta, since no base coordinate is larger than one."""
    rows = np.broadcast_to(errors.get(0, 0.0), node.x.shape).sum(-1)
    return [np.expand_dims(rows, tuple(range(1, node.outputs[0].ndim - 1)))]
