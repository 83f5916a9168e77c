"""Measures how far a recurrence carries the errors that each of its steps may make.

A running bound adds up the sizes of errors that really cancel, so it can grow exponentially even
where the recurrence forgets them. Instead, copies of the state are disturbed at every step, in
proportion to that step's own bound, and the furthest copy gives the bound.

To first order a result's error is Σ J·δ, over errors δ within their bounds b. Its deviation is at
most ‖J·b‖₂ / √3, and that of a copy at least 8·‖J·b‖₂. It then exceeds all of 16 copies with a
probability of 3e-14. docs/numerics.md has more.
"""

from collections.abc import Hashable

import numpy as np

from ortgrad.opset.core.numerics import DEVIATIONS, Array

PROBES = 16


class Probes:
    """Disturbs the copies of a state, which are stacked along a new first axis."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._lasting: dict[Hashable, Array] = {}

    def disturbed(self, name: Hashable, copies: Array, bound: Array) -> Array:
        """Adds one step's errors to the copies of the tensor of this name.

        One part is new in each step. A second repeats, as rounding does once the state has settled.
        A third is also shared by all elements, as the bias of a library function is.
        """
        key = name, copies.shape
        if key not in self._lasting:
            shared = self._random.standard_normal((PROBES,) + (1,) * (copies.ndim - 1))
            self._lasting[key] = shared + self._random.standard_normal(copies.shape, np.float32)
        draws = self._lasting[key] + self._random.standard_normal(copies.shape, np.float32)
        return np.asarray(copies + DEVIATIONS * bound * draws)


def reach(copies: Array, value: Array) -> Array:
    """Returns how far the furthest copy lies from each element. A NaN is infinitely far."""
    gaps = np.where(copies == value, 0, np.abs(np.subtract(copies, value, dtype=np.float64)))
    return np.asarray(np.where(np.isnan(gaps), np.inf, gaps).max(axis=0))
