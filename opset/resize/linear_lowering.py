"""Linear resize and its gradient as gathers and scatters, one axis at a time, for dynamic shapes.

ORT's Resize cannot serve: it takes only certain axes of certain ranks, and has no transpose. So
the graph works out the coordinates itself, by the same float32 steps.
"""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.operator import Operands
from ortgrad.opset.core.shapes import Shape, shape_of
from ortgrad.opset.resize.nearest import unless_empty
from ortgrad.opset.resize.taps import LoweredTaps

_INT64, _DOUBLE = ir.DataType.INT64, ir.DataType.DOUBLE


def forward(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    x, scales = op.cast(node["X"]), unless_empty(node.get("scales"))
    x_shape, sizes = op("Shape", x), unless_empty(node.get("sizes"))
    if scales is not None and sizes is not None:
        raise InputError("it is not known which of scales and sizes is empty")
    y_shape = sizes or op.cast(scales * op.cast(x_shape), _INT64)
    for axis, rank in _resized_axes(node, shape_of(node["X"]), sizes):
        x = _taps(op, node, x_shape, y_shape, axis, rank).apply(x)
    return [x]


def gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    dy = op.cast(node["dY"])
    y_shape = op("Shape", dy)
    for axis, rank in _resized_axes(node, shape_of(node["dY"]), node["x_shape"]):
        dy = _taps(op, node, node["x_shape"], y_shape, axis, rank).apply_transposed(dy)
    return [dy]


def _listed(value: ir.Value | None) -> Shape | None:
    """Returns what is known of the items of a list, or None if even its length is unknown."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tuple(tensor.numpy().tolist())
    source = value.producer()
    whole = source is not None and source.op_type == "Shape" and not source.attributes
    if source and whole and source.inputs[0] and (shape := shape_of(source.inputs[0])):
        return shape
    length = (shape_of(value) or (None,))[0]
    return (None,) * length if isinstance(length, int) else None


def _resized_axes(
    node: Operands[ir.Value], data: Shape | None, sizes: ir.Value | None
) -> list[tuple[int, int]]:
    """Returns each axis that may be resized, paired with the rank of the data."""
    scales = unless_empty(node.get("scales"))
    lists = [data, _listed(sizes), _listed(scales)]
    rank = max(len(items or ()) for items in lists)
    if not rank:
        raise InputError("its rank is unknown")
    one, other, factors = (items or (None,) * rank for items in lists)

    def is_copied(axis: int) -> bool:
        if scales is not None:
            return factors[axis] == 1
        return one[axis] is not None and one[axis] == other[axis]

    return [(axis, rank) for axis in range(rank) if not is_copied(axis)]


def _taps(
    op: Builder,
    node: Operands[ir.Value],
    x_shape: ir.Value,
    y_shape: ir.Value,
    axis: int,
    rank: int,
) -> LoweredTaps:
    size, out = (op("Gather", shape, axis) for shape in (x_shape, y_shape))
    real_size, real_out = op.cast(size), op.cast(out)
    scales = unless_empty(node.get("scales"))
    scale = real_out / real_size if scales is None else op("Gather", scales, axis)
    j = op.cast(op("Range", 0, out, 1))
    mode = node.attributes["coordinate_transformation_mode"]
    at = _coordinates(op, mode, j, scale, real_size, real_out)
    change = op("ReduceMax", op("Abs", x_shape - y_shape), keepdims=0)
    at = op("Where", op("Or", op("Equal", scale, 1.0), op("Equal", change, 0)), j, at)
    at = op("Unsqueeze", op("Min", op("Max", at, 0.0), real_size - 1.0), [1])

    below, above = op("Floor", at), op("Ceil", at)
    # Where both ends are one input, a weight of zero would turn an infinity into NaN.
    beyond = op("Where", op("Equal", below, above), 0.5, at - below)
    indices = op.cast(op("Concat", below, above, axis=1), _INT64)
    weights = op("Concat", 1.0 - beyond, beyond, axis=1)
    return LoweredTaps(op, rank, axis, op("Unsqueeze", size, [0]), indices, weights)


def _coordinates(
    op: Builder, mode: str, j: ir.Value, scale: ir.Value, size: ir.Value, out: ir.Value
) -> ir.Value:
    if mode == "asymmetric":
        return j / scale
    if mode == "align_corners":
        steps = op("Max", out - 1.0, 1.0)
        return j * (size - 1.0) / steps
    if mode == "half_pixel_symmetric":
        cut = 1.0 - out / (scale * size)
        offset = size * 0.5 * cut
        offset, j, scale, half = (op.cast(op.value(v), _DOUBLE) for v in (offset, j, scale, 0.5))
        return op.cast(offset + (j + half) / scale - half)
    centres = (j + 0.5) / scale
    if mode == "tf_half_pixel_for_nn":
        return centres
    at = centres - 0.5
    return at if mode == "half_pixel" else op("Where", op("Greater", out, 1.0), at, 0.0)
