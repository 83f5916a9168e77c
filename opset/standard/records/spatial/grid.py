"""GridSample and AffineGrid, the two halves of a spatial transformer."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import to_last
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records.spatial import sampling, windows
from ortgrad.opset.standard.records.spatial.sampling import Number, Samples, Tap
from ortgrad.opset.standard.reference.spatial import grid
from ortgrad.opset.standard.shape_rules import Inputs, Shapes, listed

_TAPS: dict[str, Callable[[Builder, ir.Value], list[Tap]]] = {
    "nearest": sampling.nearest_taps,
    "linear": sampling.linear_taps,
    "cubic": functools.partial(sampling.cubic_taps, a=grid.CUBIC_SLOPE),
}


def _grid_sample_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    rank, mode = op.rank(node.x), node["mode"].removeprefix("bi")
    # The places -1 and 1 lie this far outside the centres of the first and the last cell.
    margin = 0.0 if node["align_corners"] else 0.5

    def span(size: Number) -> Number:
        return size + (2 * margin - 1)

    def reflection(op: Builder, cell: ir.Value, size: Number) -> tuple[ir.Value, ir.Value | None]:
        shifted, period = cell + margin, span(size) * 2.0
        return op("Abs", shifted - op("Round", shifted / period) * period) - margin, None

    paddings = {"zeros": sampling.zeros, "border": sampling.border, "reflection": reflection}
    require(mode in _TAPS and node["padding_mode"] in paddings, "its mode or padding is unknown")
    # The grid names the last axis first.
    scales = [span(op.count(node.x, [axis])) * 0.5 for axis in range(2, rank)]
    places = [
        (op("Gather", node.input(1), rank - 3 - index, axis=-1) + 1.0) * scale - margin
        for index, scale in enumerate(scales)
    ]
    pictures = windows.counting(op, op.shape(node.x, [0]), following=rank - 2)
    taps = [_TAPS[mode](op, at) for at in places]
    samples = Samples(op, node.x, pictures, taps, paddings[node["padding_mode"]])
    dy = op.transpose(dy, to_last(rank))
    if mode == "nearest":
        return [samples.picture_gradient(dy)]
    pairs = zip(samples.place_gradients(dy), scales, strict=True)
    columns = [op("Unsqueeze", each * scale, [-1]) for each, scale in pairs]
    return [samples.picture_gradient(dy), op("Concat", *reversed(columns), axis=-1)]


def _affine_grid_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    """Multiplies dY by the base grid, which the operator itself gives for an identity transform."""
    rank = op.rank(node.y) - 2
    identity = np.eye(rank, rank + 1, dtype=op.float_type.numpy())[None]
    size = op.concat([1, 1], op("Gather", node.input(1), list(range(2, rank + 2))))
    base = op("Flatten", op("AffineGrid", identity, size, **node.attributes), axis=-1)
    rows = op("Transpose", op("Reshape", dy, [0, -1, rank]), perm=[0, 2, 1])
    return [op("Concat", op("MatMul", rows, base), op.sum(rows, [2]), axis=2)]


def _affine_grid_shape(attributes: Attributes, inputs: Inputs) -> Shapes:
    size = listed(attributes, "size", inputs, 1)
    return [(size[0], *size[2:], len(size) - 2)]


RECORDS = (
    Record(
        "AffineGrid",
        Trait.GENERATES | Trait.STAYS_WIDE,
        data=1,
        shape_rule=_affine_grid_shape,
        mixes=mixing.all_but_batch,
        gradient=_affine_grid_gradient,
        reference=grid.affine_grid,
        bound=Bound(grid.affine_grid_error, grid.affine_grid_spread),
        example={"theta": (2, 2, 3), "size": [2, 1, 3, 4]},
    ),
    Record(
        "GridSample",
        Trait.SPREADS_NAN | Trait.STAYS_WIDE,
        mixes=mixing.all_but_shared_batch,
        gradient=_grid_sample_gradient,
        reference=grid.grid_sample,
        bound=Bound(decide=grid.grid_sample_outcome),
        example={"grid": (2, 3, 5, 2)},
    ),
)
