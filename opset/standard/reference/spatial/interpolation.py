"""Interpolation between the cells of a picture, and its error.

A result is a sum of products w·x. If each weight may be off by e and each cell by d, the result may
be off by Σ(|w| + e)(|x| + d) - Σ|w||x|, besides the rounding of the sum. A weight is off mostly
because its place is: `doubt` is how far, in cells. docs/numerics.md has the derivation.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, sum_roundoff, widen
from ortgrad.opset.standard.bounds import Outcome

# The taps that an error bound looks at cover a place that is off by this much. Beyond it, the
# bound is infinite.
LARGEST_DOUBT = 0.5
# A place takes at most this many roundings, each of a number no larger than it or than the axis.
_PLACE_ROUNDINGS = 4
# By Horner's rule, the roundings of the outer cubic add up to about 40 u times its coefficient.
_CUBIC_ROUNDINGS = 64

# Takes whole positions on an axis, which may lie outside it, and its size. Returns the cells that
# they read, and whether they count.
Padding = Callable[[Array, int], tuple[Array, Array | bool]]


@dataclasses.dataclass(frozen=True)
class Filter:
    """Gives the weight of a cell from its distance: a triangle, or Keys' cubic with slope `a`."""

    a: float | None = None

    @property
    def radius(self) -> int:
        return 1 if self.a is None else 2

    def __call__(self, distance: Array) -> Array:
        d, a = np.abs(distance), self.a
        if a is None:
            return np.asarray(np.maximum(1 - d, 0))
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return np.where(d <= 1, near, np.where(d < 2, far, 0))

    def error(self, distance: Array, doubt: Array) -> Array:
        """Bounds the error of a weight that is computed in float32, from a distance in doubt."""
        doubt = doubt + self.radius * UNIT_ROUNDOFF
        weight = self(distance)
        moved = np.maximum(*(np.abs(self(distance + by) - weight) for by in (doubt, -doubt)))
        own = np.asarray(UNIT_ROUNDOFF)
        if self.a is not None:  # The cubic may turn between the two ends, by its curvature.
            own = (_CUBIC_ROUNDINGS * UNIT_ROUNDOFF + 8 * doubt**2) * max(abs(self.a), 1)
        return np.asarray(moved + np.where(np.abs(distance) < self.radius + doubt, own, 0))


LINEAR = Filter()


def place_error(at: Array, size: float) -> Array:
    """Bounds the error of places on an axis, if they are computed in float32."""
    return np.asarray(_PLACE_ROUNDINGS * UNIT_ROUNDOFF * (np.abs(widen(at)) + size))


def zeros(cell: Array, size: int) -> tuple[Array, Array | bool]:
    return cell, (cell >= 0) & (cell < size)


def border(cell: Array, size: int) -> tuple[Array, Array | bool]:
    return cell, True


@dataclasses.dataclass(frozen=True)
class Samples:
    """Reads pictures `[N, C, ...]` at places `[N, ...]`, one array of them for each spatial axis.

    Results have the shape of the places, and then the channels.
    """

    x: Array
    places: Sequence[Array]
    padding: Padding

    def nearest(self) -> Array:
        return self._sum(self.x, [[(np.rint(at), np.ones(()))] for at in self.places])

    def blended(self, weigh: Filter) -> Array:
        return self._sum(self.x, [_taps(at, weigh) for at in self.places])

    def sizes_and_error(
        self, weigh: Filter, doubts: Sequence[Array], x_error: Array | float
    ) -> tuple[Array, Array]:
        """Returns the total size of each result's terms, and a bound on its error."""
        plain = [[(cell, np.abs(w)) for cell, w in _taps(at, weigh)] for at in self.places]
        widest = [_widest_taps(at, weigh, by) for at, by in zip(self.places, doubts, strict=True)]
        sizes, most = self._sum(np.abs(self.x), plain), self._sum(np.abs(self.x) + x_error, widest)
        roundings = (2 * weigh.radius) ** len(self.places) + 2 * len(self.places)
        error = most * (1 + sum_roundoff(roundings)) - sizes
        return sizes, np.where(too_doubtful(doubts)[..., None], np.inf, error)

    def _sum(self, x: Array, axes: Sequence[Sequence[tuple[Array, Array]]]) -> Array:
        rows = np.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
        pictures = np.arange(len(x)).reshape(-1, *[1] * (self.places[0].ndim - 1))
        padded = [
            [self._padded(cell, weight, size) for cell, weight in taps]
            for taps, size in zip(axes, x.shape[2:], strict=True)
        ]
        total = np.zeros((*self.places[0].shape, x.shape[1]))
        for corner in itertools.product(*padded):
            cells, factors = zip(*corner, strict=True)
            index = np.ravel_multi_index((pictures, *cells), (len(x), *x.shape[2:]))
            weights = np.asarray(math.prod(factors))[..., None]
            total += np.where(weights == 0, 0, rows.take(index, 0) * weights)
        return total

    def _padded(self, cell: Array, weight: Array, size: int) -> tuple[Array, Array]:
        source, counts = self.padding(cell, size)
        return np.clip(np.nan_to_num(source), 0, size - 1).astype(np.int64), weight * counts


def _taps(at: Array, weigh: Filter) -> list[tuple[Array, Array]]:
    cells = (np.floor(at) + step for step in range(1 - weigh.radius, 1 + weigh.radius))
    return [(cell, weigh(cell - at)) for cell in cells]


def _widest_taps(at: Array, weigh: Filter, doubt: Array) -> list[tuple[Array, Array]]:
    """Returns each cell that a place in doubt may read, with the largest size of its weight."""
    cells = (np.rint(at) + step for step in range(-weigh.radius, 1 + weigh.radius))
    return [(cell, np.abs(weigh(cell - at)) + weigh.error(cell - at, doubt)) for cell in cells]


def too_doubtful(doubts: Sequence[Array]) -> Array:
    return np.asarray(np.max(np.broadcast_arrays(*doubts), 0) > LARGEST_DOUBT)


def either(choices: Sequence[Outcome], observed: Array | None) -> Outcome:
    """Settles results that jump at a tie. The first choice is the reference's.

    Each element takes the choice that explains the observed one best. If none was observed, the
    error covers all choices.
    """
    best = choices[0]
    if len(choices) == 1:
        return best
    value, error = best.value, _error_of(best)
    for other in choices[1:]:
        if observed is None or observed.shape != value.shape:
            error = np.maximum(error, np.abs(widen(other.value) - widen(value)) + _error_of(other))
            continue
        excess = np.abs(widen(observed) - widen(value)) - error
        better = np.abs(widen(observed) - widen(other.value)) - _error_of(other) < excess
        better &= excess > 0
        value, error = (
            np.where(better, other.value, value),
            np.where(better, _error_of(other), error),
        )
    return Outcome(value, error)


def _error_of(outcome: Outcome) -> Array:
    return np.zeros(()) if outcome.error is None else outcome.error
