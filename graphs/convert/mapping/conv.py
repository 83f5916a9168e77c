"""Conv becomes ConvFprop, and ConvTranspose becomes ConvDgrad."""

from typing import Any

import onnx_ir as ir

from ortgrad.graphs.convert.mapping.rule import Replacement, Source
from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP
from ortgrad.opset.conv.problem import SAME_MODES, ConvAxis, ConvProblem, spatial_rank
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if, require
from ortgrad.opset.core.shapes import Dim, shape_of, show


def map_conv(op: Builder, source: Source) -> Replacement:
    _spatial_rank(source)
    return Replacement(CONV_FPROP, source.node.inputs, _shared_attributes(source))


def map_conv_transpose(op: Builder, source: Source) -> Replacement:
    x, w, rank = source.input(0), source.input(1), _spatial_rank(source)
    if rank is None:
        raise Declined("its rank is unknown")
    attributes = _shared_attributes(source)
    problem = ConvProblem.of(CONV_FPROP.bind(attributes, [x, w]).attributes, rank)
    sizes = problem.split("X", shape_of(x))[2]
    kernel = problem.kernel_shape or problem.split("W", shape_of(w))[2]
    extras = list(source.attributes.get("output_padding") or [0] * rank)
    require(len(extras) == rank and min(extras) >= 0, f"output_padding {show(extras)} is invalid")
    wanted = list(source.attributes.get("output_shape") or [None] * rank)[-rank:]
    require(len(wanted) == rank, f"output_shape {show(wanted)} must have {rank} values")

    crops = list(map(_crop, problem.axes, sizes, kernel, extras, wanted))
    for axis, (_, end) in zip(problem.axes, crops, strict=True):
        decline_if(-end >= axis.stride, "its output is longer than any convolution's input")
    attributes.pop("auto_pad", None)
    attributes["pads"] = [begin for begin, _ in crops] + [max(end, 0) for _, end in crops]
    return Replacement(
        CONV_DGRAD, [x, w, _output_shape(op, problem, x, w, crops), source.optional(2)], attributes
    )


def _spatial_rank(source: Source) -> int | None:
    shapes = shape_of(source.input(0)), shape_of(source.input(1))
    rank = spatial_rank(source.attributes, *shapes)
    decline_if(rank is not None and rank > 3, f"it has {rank} spatial axes")
    return rank


def _shared_attributes(source: Source) -> dict[str, Any]:
    attributes = source.pick("kernel_shape", "strides", "pads", "auto_pad", "dilations", "group")
    if attributes.get("auto_pad") == "":  # Written by some exporters, and accepted by ORT.
        del attributes["auto_pad"]
    return attributes


def _crop(
    axis: ConvAxis, size: Dim, kernel: Dim, extra: int, wanted: int | None
) -> tuple[int, int]:
    """The cells cut from each end of the full output. A negative end adds cells."""
    if wanted is None and axis.auto_pad not in SAME_MODES:
        return axis.pads[0], axis.pads[1] - extra
    if not isinstance(kernel, int):
        raise Declined("its padding depends on a filter size that is unknown")
    if wanted is None:
        total = axis.reach(kernel) + extra - axis.stride
        decline_if(total < 0, "runtimes disagree on SAME when the stride exceeds the filter")
    elif isinstance(size, int):
        total = (size - 1) * axis.stride + axis.reach(kernel) + extra - wanted
    else:
        raise Declined("with output_shape, its padding depends on a dynamic size")
    padding = max(total, 0)
    begin = padding // 2 if axis.auto_pad == "SAME_UPPER" else padding - padding // 2
    return begin, total - begin - extra


def _output_shape(
    op: Builder, problem: ConvProblem, x: ir.Value, w: ir.Value, crops: list[tuple[int, int]]
) -> ir.Value:
    """Every size of the output is linear in the sizes of X and W."""
    from_x = op("Mul", op("Shape", x), [1, 0, *(axis.stride for axis in problem.axes)])
    from_w = op("Mul", op("Shape", w), [0, problem.groups, *(a.dilation for a in problem.axes)])
    rest = [
        1 - axis.stride - axis.dilation - sum(crop)
        for axis, crop in zip(problem.axes, crops, strict=True)
    ]
    shape = op("Add", op("Add", from_x, from_w), [0, 0, *rest])
    shape.dtype = ir.DataType.INT64
    return shape
