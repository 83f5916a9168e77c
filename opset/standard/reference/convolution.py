"""Conv and ConvTranspose over any number of axes, with one matrix product for each tap.

They follow ONNX's definitions and share nothing with the mapping onto our operators.
"""

import math
import typing
from collections.abc import Iterator, Sequence

import numpy as np

from ortgrad.opset.conv.problem import SAME_MODES, ConvAxis
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call


def conv(call: Call) -> list[Array]:
    x, w, axes, groups = call.x, call.input(1), _axes(call), call.attributes["group"]
    geometry = list(zip(axes, x.shape[2:], w.shape[2:], strict=True))
    pads = [axis.padding(size, taps) for axis, size, taps in geometry]
    outs = [typing.cast(int, axis.output(size, taps)) for axis, size, taps in geometry]
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    y = np.zeros((len(x), groups, len(w) // groups, math.prod(outs)))
    for matrices, cells in _taps(w, groups, axes, outs):
        y += matrices @ padded[cells].reshape(len(x), groups, w.shape[1], y.shape[-1])
    return [_with_bias(call, y.reshape(len(x), len(w), *outs))]


def conv_transpose(call: Call) -> list[Array]:
    x, w, axes, groups = call.x, call.input(1), _axes(call), call.attributes["group"]
    sizes, extras = x.shape[2:], call.listed("output_padding", len(axes), 0)
    full = [
        (size - 1) * axis.stride + axis.reach(taps) + extra
        for axis, size, taps, extra in zip(axes, sizes, w.shape[2:], extras, strict=True)
    ]
    wanted = list(call.attributes.get("output_shape") or [None] * len(axes))[-len(axes) :]
    crops = list(map(_crop, axes, sizes, full, wanted))
    room = [length - min(end, 0) for length, (_, end) in zip(full, crops, strict=True)]
    y = np.zeros((len(x), groups * w.shape[1], *room))
    columns = x.reshape(len(x), groups, len(w) // groups, math.prod(sizes))
    for matrices, cells in _taps(w, groups, axes, sizes):
        y[cells] += (matrices.swapaxes(1, 2) @ columns).reshape(y[cells].shape)
    kept = (slice(begin, length - end) for length, (begin, end) in zip(full, crops, strict=True))
    return [_with_bias(call, y[:, :, *kept])]


def _crop(axis: ConvAxis, size: int, full: int, wanted: int | None) -> tuple[int, int]:
    """Returns the cells to cut from each end of the full output. A negative end adds cells."""
    if wanted is None and axis.auto_pad not in SAME_MODES:
        return axis.pads
    total = full - (size * axis.stride if wanted is None else wanted)
    if wanted is None:  # As in ORT and in ONNX's shape inference, SAME adds no cells.
        total = max(total, 0)
    padding = max(total, 0)
    begin = padding // 2 if axis.auto_pad == "SAME_UPPER" else padding - padding // 2
    return begin, total - begin


def _axes(call: Call) -> list[ConvAxis]:
    rank, auto_pad = call.x.ndim - 2, call.attributes["auto_pad"]
    strides, dilations = call.listed("strides", rank, 1), call.listed("dilations", rank, 1)
    pads = call.listed("pads", 2 * rank, 0)
    return [
        ConvAxis(strides[i], dilations[i], (pads[i], pads[rank + i]), auto_pad) for i in range(rank)
    ]


def _taps(
    w: Array, groups: int, axes: list[ConvAxis], counts: Sequence[int]
) -> Iterator[tuple[Array, tuple[slice, ...]]]:
    """Yields each tap's matrix for every group, and the cells that it meets in `counts` windows."""
    for tap in np.ndindex(w.shape[2:]):
        cells = (
            slice(i * axis.dilation, i * axis.dilation + count * axis.stride, axis.stride)
            for i, axis, count in zip(tap, axes, counts, strict=True)
        )
        matrices = np.ascontiguousarray(w[:, :, *tap]).reshape(groups, len(w) // groups, w.shape[1])
        yield matrices, (slice(None), slice(None), *cells)


def _with_bias(call: Call, y: Array) -> Array:
    bias = call.optional(2)
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))
