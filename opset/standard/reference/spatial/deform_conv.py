"""DeformConv over any number of axes: samples for each tap, and then one matrix product."""

import math

import numpy as np

from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.core.sums import roundoff_of_products
from ortgrad.opset.standard.bounds import Errors, Evaluation
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.spatial import interpolation
from ortgrad.opset.standard.reference.spatial.interpolation import LINEAR, Samples

_X, _W, _OFFSET, _BIAS, _MASK = range(5)


class _Layout:
    """Arranges the inputs. Each offset group of each example counts as a picture of its own."""

    def __init__(self, call: Call) -> None:
        self._call, self._groups = call, call.attributes["group"]
        self._kernel, self._outs = call.input(_W).shape[2:], call.input(_OFFSET).shape[2:]
        self._splits = call.attributes["offset_group"]
        self._points = (len(call.x) * self._splits, *self._kernel, *self._outs)

    def samples(self) -> Samples:
        call, rank = self._call, len(self._kernel)
        strides, gaps = call.listed("strides", rank, 1), call.listed("dilations", rank, 1)
        pads, counts = call.listed("pads", 2 * rank, 0), np.indices(self._points[1:], sparse=True)
        places = [
            counts[axis] * gaps[axis] + counts[rank + axis] * strides[axis] - pads[axis] + offset
            for axis, offset in enumerate(self.by_axis(call.input(_OFFSET)))
        ]
        return Samples(self.pictures(call.x), places, interpolation.zeros)

    def pictures(self, x: Array) -> Array:
        return x.reshape(self._points[0], x.shape[1] // self._splits, *x.shape[2:])

    def by_axis(self, offsets: Array) -> Array:
        rank = len(self._kernel)
        split = offsets.reshape(self._points[0], *self._kernel, rank, *self._outs)
        return np.moveaxis(split, 1 + rank, 0)

    def mask(self, mask: Array | None) -> Array:
        return np.ones(()) if mask is None else mask.reshape(*self._points, 1)

    def columns(self, samples: Array) -> Array:
        """Returns a matrix for each example and group, with a column for each output."""
        rows = math.prod(self._call.input(_W).shape[1:])
        shape = len(self._call.x), self._groups, rows, math.prod(self._outs)
        return np.moveaxis(samples, -1, 1).reshape(shape)

    def filters(self, w: Array) -> Array:
        return w.reshape(self._groups, len(w) // self._groups, -1)

    def output(self, products: Array, bias: Array | None) -> Array:
        y = products.reshape(len(self._call.x), len(self._call.input(_W)), *self._outs)
        return y if bias is None else y + bias.reshape(-1, *[1] * len(self._outs))


def deform_conv(call: Call) -> list[Array]:
    layout = _Layout(call)
    columns = layout.columns(layout.samples().blended(LINEAR) * layout.mask(call.optional(_MASK)))
    return [layout.output(layout.filters(call.input(_W)) @ columns, call.optional(_BIAS))]


def deform_conv_error(node: Evaluation, errors: Errors | None = None) -> list[Array]:
    """Bounds the samples as an interpolation, and carries that through the mask and the product."""
    call, layout = node.call, _Layout(node.call)

    def error_of(index: int) -> Array:
        return np.broadcast_to((errors or {}).get(index, 0.0), call.input(index).shape)

    samples, moves = layout.samples(), layout.by_axis(error_of(_OFFSET))
    doubts = [
        interpolation.place_error(at, size) + move
        for at, move, size in zip(samples.places, moves, call.x.shape[2:], strict=True)
    ]
    sizes, error = samples.sizes_and_error(LINEAR, doubts, layout.pictures(error_of(_X)))
    if (mask := call.optional(_MASK)) is not None:
        mask, mask_error = layout.mask(np.abs(mask)), layout.mask(error_of(_MASK))
        sizes, error = sizes * mask, error * (mask + mask_error) + sizes * mask_error
    sizes, error = layout.columns(sizes), layout.columns(error)
    w, w_error = layout.filters(np.abs(call.input(_W))), layout.filters(error_of(_W))
    # The mask's product and the bias's sum round once each.
    total = (w + w_error) @ error + roundoff_of_products(w, sizes, extra=2) * (w @ sizes)
    if w_error.any():
        total = total + w_error @ sizes
    if (bias := call.optional(_BIAS)) is not None:  # A runtime may start each sum from it.
        bias = error_of(_BIAS) + np.abs(bias) * (w.shape[-1] + 1) * UNIT_ROUNDOFF
    return [layout.output(total, bias)]
