"""How a kernel goes through a program's broadcast tensors."""

import dataclasses
import math
from collections.abc import Sequence

from ortgrad.kernels.cuda.include.axes import Axis, in_packs, merged
from ortgrad.kernels.cuda.include.streaming import LOADS, vector_width
from ortgrad.kernels.cuda.plan import Buffer, ceil_div, cpp_type

# The run widths to try. A run holds at least one word, which is four booleans, and more than eight
# values would cost too many registers.
_WIDTHS = (8, 4)


@dataclasses.dataclass(frozen=True)
class Walk:
    axes: list[Axis]  # These count runs. Each has the inputs' strides, then the outputs'.
    width: int  # The elements of a run.
    turns: int  # The runs that a thread takes at once.
    counts: list[int]  # For each tensor: the width, or 1 if it is broadcast along a run.

    def ports(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[str]:
        """Returns each tensor's C++ type in ports.cuh."""
        kinds = ["In"] * len(inputs) + ["Out"] * len(outputs)
        triples = zip(kinds, [*inputs, *outputs], self.counts, strict=True)
        return [f"{kind}<{cpp_type(tensor.dtype)}, {count}>" for kind, tensor, count in triples]


def walk_of(shape: Sequence[int], inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Walk:
    """Chooses the walk over `shape`, to which every tensor broadcasts."""
    tensors = [*inputs, *outputs]
    axes = merged(
        Axis(shape[-back], tuple(_stride(tensor.shape, back) for tensor in tensors))
        for back in range(1, len(shape) + 1)
    )
    moving = [stride > 0 for stride in axes[0].strides] if axes else [False] * len(tensors)
    streamed = [tensor for tensor, moves in zip(tensors, moving, strict=True) if moves]
    width = _width(axes[0].extent, streamed) if streamed else 1
    counts = [width if moves else 1 for moves in moving]
    turns = ceil_div(LOADS, max(sum(moving[: len(inputs)]), 1)) if axes else 1
    return Walk(in_packs(axes, width, counts), width, turns, counts)


def _stride(shape: Sequence[int], back: int) -> int:
    """Returns the stride of axis `-back`, or 0 if it is broadcast. Empty axes count as size 1."""
    if back > len(shape) or shape[-back] == 1:
        return 0
    return math.prod(size or 1 for size in shape[len(shape) - back + 1 :])


def _width(extent: int, streamed: Sequence[Buffer]) -> int:
    """Chooses a width at which a run of the largest tensors is one access.

    Smaller tensors stay in the cache, so a run of theirs may take several.
    """
    if not all(tensor.aligned for tensor in streamed):
        return 1
    largest = max(tensor.size for tensor in streamed)
    most = min(vector_width(tensor) for tensor in streamed if tensor.size == largest)
    return next((w for w in _WIDTHS if w <= max(most, _WIDTHS[-1]) and extent % w == 0), 1)
