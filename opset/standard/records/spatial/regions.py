"""The operators of object detection: RoiAlign, MaxRoiPool and NonMaxSuppression.

As in PyTorch, a box gets no gradient. The gradients of the two poolings go through the boxes one
row of bins at a time, so that no tensor holds every sample of every box.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.spatial.sampling import Table, clamped, linear_taps
from ortgrad.opset.standard.records.spatial.windows import counting
from ortgrad.opset.standard.reference.spatial import regions, suppression


@dataclasses.dataclass(frozen=True)
class _Bins:
    """The taps of all boxes along one axis, as tables of `[box, bin, tap]`."""

    count: int
    cells: ir.Value
    weights: ir.Value


def _ends(op: GradientBuilder, node: Node, axis: int) -> list[ir.Value]:
    """Returns the start and the end of each box, as `[box, 1, 1]`. A box ends in x1, y1, x2, y2."""
    columns = (op("Gather", node.input(1), np.array([[at - axis]]), axis=1) for at in (-3, -1))
    return [column * node["spatial_scale"] for column in columns]


def _up_to_largest(op: GradientBuilder, counts: ir.Value) -> ir.Value:
    """Returns 0, 1, 2 and so on, for as many taps as any bin has, and at least one."""
    listed = op.concat(op("Reshape", op.cast(counts, ir.DataType.INT64), [-1]), [1])
    return op.cast(counting(op, op("ReduceMax", listed)), op.float_type)


def _aligned_bins(op: GradientBuilder, node: Node, axis: int) -> _Bins:
    out, size = node[("output_height", "output_width")[axis]], op.count(node.x, [2 + axis])
    start, end = _ends(op, node, axis)
    if node["coordinate_transformation_mode"] == "half_pixel":
        start, end = start - 0.5, end - 0.5
        width = (end - start) / float(out)
    else:
        width = op("Max", end - start, 1.0) / float(out)
    ratio = node["sampling_ratio"]
    count = op.value(float(ratio)) if ratio else op("Ceil", width)
    steps, divisor = _up_to_largest(op, count), op("Max", count, 1.0)
    # A box with fewer samples than others repeats its last, which a mean must not count.
    shares = (op("Min", steps, divisor - 1.0) + 0.5) / divisor
    at = start + (shares + np.arange(out, dtype=op.float_type.numpy())[:, None]) * width
    inside = op("And", op("GreaterOrEqual", at, -1.0), op("LessOrEqual", at, size))
    if node["mode"] == "avg":
        share = op("Where", op("And", inside, op("Less", steps, count)), 1.0 / divisor, 0.0)
    else:
        share = op("Where", op("And", inside, op("Greater", count, 0.0)), 1.0, 0.0)
    taps = linear_taps(op, op("Min", op("Max", at, 0.0), size - 1.0))
    cells = op("Concat", *(clamped(op, tap.cell, size) for tap in taps), axis=2)
    return _Bins(out, cells, op("Concat", *(share * tap.weight for tap in taps), axis=2))


def _whole_bins(op: GradientBuilder, node: Node, axis: int) -> _Bins:
    out, size = node["pooled_shape"][axis], op.count(node.x, [2 + axis])
    first, last = (op("Sign", v) * op("Floor", op("Abs", v) + 0.5) for v in _ends(op, node, axis))
    # The edges between bins depend on float32's rounding, so they are computed from integers alone.
    length = op.cast(op("Max", last - first + 1.0, 1.0), ir.DataType.INT64)
    width = op.cast(length, FLOAT32) / op.cast(op.value(out), FLOAT32)
    starts, stops = (
        op(
            "Clip",
            op(rounding, width * op.cast(op.value(bins[:, None]), FLOAT32)) + first,
            0.0,
            size,
        )
        for rounding, bins in (("Floor", np.arange(out)), ("Ceil", np.arange(out) + 1))
    )
    cells = clamped(op, op("Min", starts + _up_to_largest(op, stops - starts), stops - 1.0), size)
    return _Bins(
        out, cells, op.expand_like(op("Where", op("Less", starts, stops), 1.0, 0.0), cells)
    )


def _each(op: GradientBuilder, bins: _Bins, value: ir.Value, axis: int) -> Iterator[ir.Value]:
    """Yields the part of a tensor for each bin along its `axis`, which is dropped.

    ORT would fuse Gathers into a Split, as it would a MatMul and an Add into a Gemm. It runs fused
    nodes last, so that the large tensors of all rows would be alive at once.
    """
    for part in op.several(bins.count, "Split", value, [1] * bins.count, axis=axis):
        yield op("Squeeze", part, [axis])


def _mean_gradient(
    op: GradientBuilder, x: ir.Value, pictures: ir.Value, dy: ir.Value, rows: _Bins, columns: _Bins
) -> ir.Value:
    """Returns Σ AᵀdY B over the boxes, where A and B hold a box's weights down and across.

    The rows of all pictures are numbered through, so one product adds up the boxes.
    """
    height, width = op.shape(x, [2]), op.shape(x, [3])

    def matrix(bins: _Bins, cells: ir.Value, size: ir.Value) -> ir.Value:
        zeros = op("Expand", 0.0, op.concat(op.shape(dy, [0]), [bins.count], size))
        return op("ScatterElements", zeros, cells, bins.weights, axis=2, reduction="add")

    cells = op("Unsqueeze", pictures, [1, 2]) * height + rows.cells
    down = matrix(rows, cells, op.shape(x, [0]) * height)
    across = matrix(columns, columns.cells, width)
    total = None
    for weights, gradients in zip(_each(op, rows, down, 1), _each(op, rows, dy, 2), strict=True):
        spread = op("Flatten", op("MatMul", gradients, across))
        total = op("Gemm", weights, spread, total, transA=1)
    return op.transpose(op("Reshape", total, op.shape(x, [0, 2, 1, 3]), allowzero=1), [0, 2, 1, 3])


def _max_gradient(
    op: GradientBuilder, x: ir.Value, pictures: ir.Value, dy: ir.Value, rows: _Bins, columns: _Bins
) -> ir.Value:
    """Finds the first largest term of each bin again, and gives dY to its cell."""
    table, pictures = Table(op, x, 4), op("Unsqueeze", pictures, [1, 2, 3])
    across = [op("Unsqueeze", each, [2]) for each in (columns.cells, columns.weights)]
    taps = op.shape(rows.cells, [2]) * op.shape(columns.cells, [2])
    shape, total = op.concat(op.shape(dy, [0, 3]), taps), table.zeros()
    by_row = [
        _each(op, rows, op("Unsqueeze", each, [2, 4]), 1) for each in (rows.cells, rows.weights)
    ]
    for *down, gradients in zip(*by_row, _each(op, rows, dy, 2), strict=True):
        cells, weights = (
            op("Reshape", each, shape, allowzero=1)
            for each in (table.row_numbers(pictures, [down[0], across[0]]), down[1] * across[1])
        )
        terms = op("Gather", table.rows, cells) * op("Unsqueeze", weights, [3])
        winners = op("ArgMax", terms, axis=2, keepdims=0)
        cells, weights = (op("GatherElements", each, winners, axis=2) for each in (cells, weights))
        shares = op.transpose(gradients, [0, 2, 1]) * weights
        flat = [op("Flatten", each, axis=2) for each in (cells, shares)]
        total = op("ScatterElements", total, *flat, reduction="add")
    return table.as_pictures(total)


def _roi_align_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    pooled = _mean_gradient if node["mode"] == "avg" else _max_gradient
    bins = (_aligned_bins(op, node, axis) for axis in (0, 1))
    return [pooled(op, node.x, node.input(2), dy, *bins)]


def _max_roi_pool_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    pictures = op.cast(op("Gather", node.input(1), 0, axis=1), ir.DataType.INT64)
    return [
        _max_gradient(op, node.x, pictures, dy, *(_whole_bins(op, node, axis) for axis in (0, 1)))
    ]


RECORDS = (
    Record(
        "MaxRoiPool",
        Trait.STAYS_WIDE,
        data=1,
        gradient=_max_roi_pool_gradient,
        reference=regions.max_roi_pool,
        bound=Bound(decide=regions.max_roi_pool_outcome),
        example={
            "rois": np.array([[1, 0, 0, 3, 1], [0, 1, 0, 2, 2]], np.float32),
            "pooled_shape": [2, 2],
        },
    ),
    Record(
        "NonMaxSuppression",
        Trait.SIZED_BY_VALUES,
        data=2,
        reference=suppression.non_max_suppression,
        bound=Bound(decide=suppression.outcome),
    ),
    Record(
        "RoiAlign",
        Trait.SPREADS_NAN | Trait.STAYS_WIDE,
        data=1,
        gradient=_roi_align_gradient,
        reference=regions.roi_align,
        bound=Bound(decide=regions.roi_align_outcome),
        example={
            "rois": np.array([[0, 0, 3, 1], [1, 0.5, 2, 2.5]], np.float32),
            "batch_indices": [1, 0],
            "output_width": 2,
        },
    ),
)
