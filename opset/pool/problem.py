"""The geometry of a pooling, shared by its two directions. Sizes may be unknown."""

import dataclasses

from ortgrad.opset.conv.problem import SAME_MODES, ConvAxis, count_windows, sliding_axes
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import Dim, Shape, show
from ortgrad.opset.core.sizes import Size


@dataclasses.dataclass(frozen=True)
class PoolAxis(ConvAxis):
    index: int  # Its place among the axes of X.
    kernel: int
    ceil_mode: bool

    @property
    def may_crop(self) -> bool:
        """Whether SAME padding is negative for some sizes, as the windows skip cells."""
        return self.auto_pad in SAME_MODES and self.stride > self.kernel

    def windows(self, size: Dim) -> Dim:
        if isinstance(size, Size):
            return count_windows(
                size, self.reach(self.kernel), self.stride, self.pads, self.auto_pad, self.ceil_mode
            )
        if not isinstance(size, int):
            keeps = self.auto_pad in SAME_MODES or sum(self.pads) == self.reach(self.kernel) - 1
            return size if keeps and self.stride == 1 else None
        require(size > 0, "X has an empty spatial axis")
        begin, end = self.padding(size, self.kernel)
        padded, reach = begin + size + end, self.reach(self.kernel)
        # As in ORT, a lone window may overhang by less than a stride.
        require(padded - reach > -self.stride, f"the window spans {reach} cells of only {padded}")
        count = (max(padded - reach, 0) + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if (count - 1) * self.stride >= begin + size:
            count -= 1
        starts = range(-begin, min(0, count * self.stride - begin), self.stride)
        covered = self.dilation <= size or all(start % self.dilation < size for start in starts)
        require(covered, "a dilated window covers nothing but padding")
        return count


def pool_axes(attributes: Attributes) -> list[PoolAxis]:
    """Returns the axes of a pooling that our kernels can run."""
    axes = window_axes(attributes)
    for axis in axes:
        require(not axis.may_crop, f"{axis.auto_pad} takes no stride beyond the kernel")
    return axes


def window_axes(attributes: Attributes) -> list[PoolAxis]:
    kernel, auto_pad = attributes["kernel_shape"], attributes["auto_pad"]
    require(len(kernel) <= 3, f"kernel_shape {show(kernel)} must have 1 to 3 values")
    first, ceil_mode = 1 if attributes["channels_last"] else 2, bool(attributes["ceil_mode"])
    axes = [
        PoolAxis(**vars(axis), index=first + i, kernel=kernel[i], ceil_mode=ceil_mode)
        for i, axis in enumerate(sliding_axes(attributes, len(kernel)))
    ]
    for axis in axes:
        require(max(axis.pads) < axis.kernel, "pads must be smaller than kernel_shape")
        # ORT's pooling departs from ONNX there, so no one answer is right.
        plain = auto_pad not in SAME_MODES or axis.dilation == 1
        require(plain, f"{auto_pad} takes no dilation")
    return axes


def pooled_shape(attributes: Attributes, x: Shape | None) -> Shape:
    axes = pool_axes(attributes)
    rank = len(axes) + 2
    y: list[Dim] = [None] * rank if x is None else list(x)
    require(len(y) == rank, f"X {show(y)} must have rank {rank}")
    for axis in axes:
        y[axis.index] = axis.windows(y[axis.index])
    return tuple(y)
