"""The two computations behind the three operators, and how their batches are split."""

import dataclasses
import math

import numpy as np

from ortgrad.kernels.cuda.conv.geometry import Window
from ortgrad.kernels.cuda.conv.tensor import CELL, CHANNEL, GROUP, OUTER, Tensor
from ortgrad.kernels.cuda.plan import Buffer, Struct, ceil_div, divisor, null

# The most pixels, or packs of one tensor, that a launch indexes in 32 bits. A Divisor ends at 2^31,
# and a block's indices run a little past the end.
LARGEST_INDEX = 2**30


@dataclasses.dataclass(frozen=True)
class Correlation:
    """The forward or the data gradient.

    `target` is `source` seen through `filter`, plus `bias`, plus `addend`, and then clamped.
    """

    window: Window
    source: Tensor
    filter: Tensor
    bias: Buffer | None
    target: Tensor
    addend: Tensor | None
    clamp: Struct

    def images(self, part: range) -> "Correlation":
        return dataclasses.replace(
            self,
            source=self.source.images(part),
            target=self.target.images(part),
            addend=self.addend and self.addend.images(part),
        )

    def stores_whole_packs(self, axis: int) -> bool:
        return all(each.has_whole_packs(axis) for each in (self.target, self.addend) if each)

    def epilogue_arguments(self) -> tuple[Buffer, ...]:
        """The two pointers of a `Bias`, and the two of an `Epilogue`."""
        absent = typed = null(self.target.dtype)
        single = null(np.float32)
        if self.bias is not None:
            typed, single = (
                (typed, self.bias) if self.bias.dtype == np.float32 else (self.bias, single)
            )
        return typed, single, self.target.buffer, self.addend.buffer if self.addend else absent


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    window: Window
    x: Tensor
    dy: Tensor
    dw: Tensor
    split_k: int


def images_per_launch(along: int, *tensors: Tensor) -> int:
    """When they are packed along GROUP or CHANNEL. It is 0 if one image is too large."""
    return LARGEST_INDEX // max(
        tensor.shape[CELL] * tensor.shape[GROUP + CHANNEL - along] * tensor.packs(along)
        for tensor in tensors
    )


def batch_parts(along: int, *tensors: Tensor) -> list[range]:
    """The images of each launch."""
    images = tensors[0].shape[OUTER]
    each = ceil_div(images, ceil_div(images, images_per_launch(along, *tensors)))
    return [range(first, min(first + each, images)) for first in range(0, images, each)]


def flat_grid(*counts: int) -> tuple[list[int], list[Struct]]:
    """Four nested counts as a grid of one axis, and the divisors for `block_digits`."""
    return [math.prod(counts)], [divisor(count) for count in counts[1:]]
