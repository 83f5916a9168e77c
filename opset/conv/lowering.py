"""Convolution and its gradients as standard float32 Conv and ConvTranspose, for dynamic shapes."""

import onnx_ir as ir

from ortgrad.opset.conv.problem import SAME_MODES, ConvProblem, spatial_rank
from ortgrad.opset.core.builder import Builder, Operand
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import Operands
from ortgrad.opset.core.shapes import ValueInfo, shape_of, to_first, to_last

_BEFORE_FIRST = -(2**63)


def forward(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    conv = _Lowering(op, node, node["X"], node["W"])
    x, w = conv.channels_first(node["X"]), conv.filter(node["W"], node["X"])
    pads = [axis.pads[side] for side in (0, 1) for axis in conv.problem.axes]
    if conv.pads_to_same:
        x = conv.pad(x, *conv.padding(conv.spatial_shape(x), conv.spatial_shape(w)))
    bias = [op.cast(node["B"])] if "B" in node.inputs else []
    return [conv.own_layout(op("Conv", x, w, *bias, pads=pads, **conv.attributes))]


def data_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    conv = _Lowering(op, node, node["dY"], node["W"])
    dy, w = conv.channels_first(node["dY"]), conv.filter(node["W"], node["dY"])
    sizes = op("Gather", node["x_shape"], conv.to_channels_first[2:])
    begin, _ = conv.padding(sizes, conv.spatial_shape(w))
    end = begin + sizes
    # This is the gradient of the padded input. Cells that no window reached are added as zeros.
    reached = op("ConvTranspose", dy, w, **conv.attributes)
    missing = op("Max", end - conv.spatial_shape(reached), 0)
    padded = conv.pad(reached, [0] * len(conv.spatial_axes), missing)
    dx = op("Slice", padded, begin, end, conv.spatial_axes)
    if "B" in node.inputs:
        axes = list(range(1, conv.problem.rank - 1))
        dx = dx + op("Unsqueeze", op.cast(node["B"]), axes)
    return [conv.own_layout(dx)]


def weight_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    """Convolves X with dY, after swapping batch with channels, and stride with dilation."""
    conv = _Lowering(op, node, node["X"], node["dY"])
    kernel, groups = list(node.attributes["kernel_shape"]), conv.problem.groups
    x, dy = conv.channels_first(node["X"]), conv.channels_first(node["dY"])
    bias_gradient = op("ReduceSum", dy, [0, *conv.spatial_axes], keepdims=0)

    x = conv.pad(x, *conv.padding(conv.spatial_shape(x), kernel))
    x, dy = conv.at_least_one_image(x), conv.at_least_one_image(dy)
    sizes = conv.spatial_shape(x)
    by_group = op("Reshape", x, op.concat([0, groups, -1], sizes))
    images = op.transpose(by_group, [2, 1, 0, *range(3, conv.problem.rank + 1)])
    swap = [1, 0, *conv.spatial_axes]
    products = op(
        "Conv",
        op("Reshape", images, op.concat([0, -1], sizes)),
        op.transpose(dy, swap),
        group=groups,
        strides=conv.attributes["dilations"],
        dilations=conv.attributes["strides"],
    )
    taps = op("Slice", products, [0] * len(kernel), kernel, conv.spatial_axes)
    return [conv.filter_layout(conv.flip(op.transpose(taps, swap))), bias_gradient]


def _to_channels_first(problem: ConvProblem) -> list[int]:
    return to_first(problem.rank) if problem.channels_last else list(range(problem.rank))


def _from_channels_first(problem: ConvProblem) -> list[int]:
    return to_last(problem.rank) if problem.channels_last else list(range(problem.rank))


class _Lowering:
    def __init__(self, op: Builder, node: Operands[ir.Value], *tensors: ir.Value) -> None:
        shapes = [shape_of(tensor) for tensor in tensors]
        if "x_shape" in node.inputs:
            shapes.append(ValueInfo.of_value(node["x_shape"]).as_list("x_shape"))
        rank = spatial_rank(node.attributes, *shapes)
        if rank is None:
            raise InputError("its rank is unknown; give it a kernel_shape")
        self.op = op
        self.problem = ConvProblem.of(node.attributes, rank)
        self.pads_to_same = node.attributes["auto_pad"] in SAME_MODES
        self.spatial_axes = list(range(2, rank + 2))
        self.to_channels_first = _to_channels_first(self.problem)
        self.attributes: dict[str, list[int] | int] = {
            "strides": [axis.stride for axis in self.problem.axes],
            "dilations": [axis.dilation for axis in self.problem.axes],
            "group": self.problem.groups,
        }

    def channels_first(self, value: ir.Value) -> ir.Value:
        return self.op.transpose(self.op.cast(value), self.to_channels_first)

    def own_layout(self, value: ir.Value) -> ir.Value:
        return self.op.transpose(value, _from_channels_first(self.problem))

    def filter_layout(self, value: ir.Value) -> ir.Value:
        return self.op.transpose(value, _from_channels_first(self.problem.for_filter))

    def filter(self, w: ir.Value, data: ir.Value) -> ir.Value:
        rounded = self.op.cast(self.op.cast(w, data.dtype or FLOAT32))
        return self.flip(self.op.transpose(rounded, _to_channels_first(self.problem.for_filter)))

    def flip(self, w: ir.Value) -> ir.Value:
        if not self.problem.flips_filter:
            return w
        count = len(self.spatial_axes)
        last, before_first, backwards = [-1] * count, [_BEFORE_FIRST] * count, [-1] * count
        return self.op("Slice", w, last, before_first, self.spatial_axes, backwards)

    def spatial_shape(self, value: ir.Value) -> ir.Value:
        return self.op("Shape", value, start=2)

    def pad(self, value: ir.Value, begin: Operand, end: Operand) -> ir.Value:
        return self.op("Pad", value, self.op.concat([0, 0], begin, [0, 0], end))

    def at_least_one_image(self, value: ir.Value) -> ir.Value:
        """Pads an empty batch with a blank image, or it would become channels that ORT refuses."""
        op = self.op
        missing = op("Max", [1] - op("Shape", value, end=1), 0)
        zeros = op("ConstantOfShape", op.concat(missing, op("Shape", value, start=1)))
        return op.concat(value, zeros)

    def padding(self, sizes: ir.Value, kernel: Operand) -> tuple[Operand, Operand]:
        """Returns the pads at the start and at the end of each spatial axis.

        SAME is worked out in the graph, as ORT refuses it with dilation, and does not clamp it.
        """
        op, axes = self.op, self.problem.axes
        if not self.pads_to_same:
            return [axis.pads[0] for axis in axes], [axis.pads[1] for axis in axes]
        reach = (op.value(kernel) - 1) * self.attributes["dilations"]
        after_last_start = op("Mod", sizes - 1, self.attributes["strides"])
        total = op("Max", reach - after_last_start, 0)
        smaller = total / 2
        larger = total - smaller
        return (smaller, larger) if axes[0].auto_pad == "SAME_UPPER" else (larger, smaller)
