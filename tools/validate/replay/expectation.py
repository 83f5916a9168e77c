"""Compares a node's recorded outputs with their reference values and error bounds."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from ortgrad.opset.core.numerics import FLUSHED, Array, widen
from ortgrad.tools.compare import Comparison, compare


@dataclasses.dataclass(frozen=True)
class Expectation:
    """Holds one output's reference and bound, and marks the elements that are excused from them."""

    value: Array
    bound: Array
    reached: Array | None = None  # Marks what depends on a NaN or Inf in the node's inputs.
    unbounded: str | None = None  # Why the bound means nothing, if that is so.

    def judged(self, got: Array) -> Array | None:
        """Returns a mask of the elements that count, or None if all of them do."""
        if got.shape != self.value.shape or (self.reached is None and not self.unbounded):
            return None
        wanted, finite = np.isfinite(widen(self.value)), np.isfinite(widen(got))
        # An element that a NaN input reaches counts only if it is finite on both sides. Runtimes
        # differ on what such an input does, and the node that made the NaN takes the blame.
        counts = np.True_ if self.reached is None else (wanted & finite) | ~self.reached
        return np.asarray(counts & wanted & ~finite if self.unbounded else counts)

    def compare(self, got: Array) -> Comparison:
        # A NaN elsewhere in the inputs may have spoiled the bound. It is then taken as infinite,
        # which still excuses no NaN here.
        bound = (
            self.bound
            if self.reached is None
            else np.nan_to_num(self.bound, nan=np.inf, posinf=np.inf)
        )
        return compare(got, self.value, bound, self.judged(got))

    def proves_nothing(self) -> bool:
        """Returns whether the bound is so wide that a tensor of zeros would mostly pass too."""
        sizes, bounds = np.broadcast_arrays(np.abs(self.value), self.bound)
        counted = sizes > FLUSHED  # Anything smaller is zero in float32.
        return bool(counted.any()) and (bounds >= sizes)[counted].mean() > 0.5


def worst(
    expectations: Mapping[int, Expectation], results: Mapping[int, Array]
) -> tuple[int, Comparison]:
    """Returns the index and comparison of the worst output. Both arguments are keyed by index."""
    found = [(index, expectations[index].compare(got)) for index, got in results.items()]
    return max(found, key=lambda pair: pair[1].ratio)
