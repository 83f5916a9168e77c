"""Writes quantising and dequantising as float32 arithmetic, in which a code is a whole number."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.marks import mark_quantizer
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import Shape, shape_of

# A scale, a zero point or a limit. It is an array if it is the same in every run.
Parameter = ir.Value | Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """Tells which elements of a tensor of this `shape` share a scale."""

    shape: Shape | None
    axis: int
    block: int

    @classmethod
    def of(cls, node: ir.Node) -> "Layout":
        axis, block = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
        return cls(shape_of(operand(node, 0)), axis or 0, block or 0)

    def grouped(self, parameter: Parameter) -> list[int]:
        """Returns the shape in which a parameter has an element for each group of the tensor."""
        given = parameter.shape if isinstance(parameter, np.ndarray) else shape_of(parameter)
        sizes = _fixed(given, "a scale or zero point")
        if math.prod(sizes) == 1:
            return []
        if self.block:
            sizes = _fixed(self.shape, "a tensor that is quantised by block")
            sizes[self.axis] = -(-sizes[self.axis] // self.block)
        elif math.prod(sizes) in sizes:
            if self.shape is None and self.axis >= 0:
                raise InputError("the rank of a tensor that is quantised along an axis is unknown")
            after = -1 - self.axis if self.axis < 0 else len(self.shape or ()) - 1 - self.axis
            return [math.prod(sizes), *[1] * after]
        return sizes

    def blocks(self) -> Array:
        """Returns the block of each position along the axis."""
        return np.arange(_fixed(self.shape, "a tensor")[self.axis]) // self.block


def _fixed(shape: Shape | None, what: str) -> list[int]:
    sizes = [size for size in shape or () if isinstance(size, int)]
    if shape is None or len(sizes) < len(shape):
        raise InputError(f"the shape of {what} must be fixed")
    return sizes


class QuantizerBuilder(Builder):
    """Marks every node that it adds. Each takes the tensor being rounded as its first input."""

    def add_node(self, node: ir.Node) -> None:
        mark_quantizer(node)
        super().add_node(node)

    def spread(self, parameter: Parameter, layout: Layout) -> ir.Value:
        """Returns a parameter in float32, so that it broadcasts to the tensor."""
        shape = layout.grouped(parameter)
        if isinstance(parameter, ir.Value):
            value = self.cast(parameter)
            value = value if shape_of(parameter) == tuple(shape) else self("Reshape", value, shape)
        elif (parameter == parameter.flat[0]).all():
            return self.value(float(parameter.flat[0]))
        else:
            value = self.value(parameter.astype(np.float32).reshape(shape))
        by_block = layout.block and shape
        return self("Gather", value, layout.blocks(), axis=layout.axis) if by_block else value

    def quantize(
        self,
        x: ir.Value,
        scale: Parameter,
        zero: Parameter,
        limits: tuple[float, float],
        layout: Layout,
    ) -> ir.Value:
        """Returns the codes of x. The gradient passes the rounding, but not a saturation.

        The clip comes first, and reaches almost half a step past each limit. So an element that
        merely rounds to the outermost code keeps its gradient.
        """
        steps = self("Div", self.cast(x), self.spread(scale, layout))
        if isinstance(zero, ir.Value):
            offset = self.spread(zero, layout)
            ends = [self("Sub", end, offset) for end in _ends(limits, np.zeros(()), 2**-8)]
        else:
            ends = [self.spread(end, layout) for end in _ends(limits, zero, 0)]
        if layout.grouped(zero) and (isinstance(zero, ir.Value) or np.ptp(zero)):
            steps = self("Min", self("Max", steps, ends[0]), ends[1])
        else:
            steps = self("Clip", steps, *ends)
        steps = self("Round", steps)
        mark_quantizer(self.nodes[-1], straight_through=True)
        return self._shift("Add", steps, zero, layout)

    def dequantize(
        self, codes: ir.Value, scale: Parameter, zero: Parameter, layout: Layout
    ) -> ir.Value:
        return self("Mul", self._shift("Sub", codes, zero, layout), self.spread(scale, layout))

    def dynamic_range(self, x: ir.Value, rank: int) -> tuple[ir.Value, ir.Value]:
        """Returns the scale and the zero point that DynamicQuantizeLinear finds."""
        x, axes = self.cast(x), list(range(rank)) or None
        high = self("Max", self("ReduceMax", x, axes, keepdims=0), 0.0)
        low = self("Min", self("ReduceMin", x, axes, keepdims=0), 0.0)
        width = self("Sub", high, low)
        scale = self("Where", self("Equal", width, 0.0), 1.0, self("Div", width, 255.0))
        zero = self("Round", self("Neg", self("Div", low, scale)))
        for value in (scale, zero):
            value.dtype, value.shape = self.float_type, ir.Shape([])
        return scale, zero

    def _shift(self, op_type: str, x: ir.Value, zero: Parameter, layout: Layout) -> ir.Value:
        needed = isinstance(zero, ir.Value) or zero.any()
        return self(op_type, x, self.spread(zero, layout)) if needed else x


def sides(limits: tuple[float, float], zero: Array) -> tuple[Array, Array]:
    """Returns the steps above and below the zero point that a range must grow to cover.

    A side with few codes counts as long as the other, since to cover it would coarsen that one many
    times over. A side without any stands for a Relu, and is infinite.
    """
    up, down = limits[1] - zero, zero - limits[0]
    longer = np.maximum(up, down)
    up, down = (
        np.where(2 * side >= longer, side, np.where(side, longer, np.inf)) for side in (up, down)
    )
    return up, down


def _ends(limits: tuple[float, float], zero: Array, room: float) -> list[Array]:
    """Returns the outermost steps from the zero point that round to a code within the limits.

    `room` keeps them so when a zero point is subtracted later, which may round them outwards.
    """
    low, high = limits[0] - zero - 0.5 + room, limits[1] - zero + 0.5 - room
    return [
        np.asarray(np.nextafter(np.asarray(end, np.float32), np.float32(inwards)))
        for end, inwards in ((low, np.inf), (high, -np.inf))
    ]
