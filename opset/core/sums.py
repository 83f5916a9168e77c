"""Error bounds for float32 sums whose terms may repeat, as those of a blank picture do.

Adding equal terms makes the same rounding error again and again, so it grows with n and not with
√n. Each bound here is relative to the sum of the terms' sizes, like `sum_roundoff`, which it equals
for data that does not repeat. docs/numerics.md has the derivation.
"""

import math
from collections.abc import Callable

import numpy as np

from ortgrad.opset.core.numerics import DEVIATIONS, UNIT_ROUNDOFF, Array, sum_roundoff, widen

# Adds up, for each result, the elements of an array that lie where its terms do.
Total = Callable[[Array], Array]

# A few distinct values can cancel at one frequency by chance, but hardly at three.
_HARMONICS = 3


def roundoff_of_sums(values: Array, terms: int, total: Total) -> Array:
    """Bounds each sum that `total` takes of `values`, if it rounds at most `terms` times."""
    return _roundoff(terms, _alike(values, terms, total))


def roundoff_along(values: Array, axis: int, extra: int = 0) -> Array:
    """Bounds the sums along one axis, which is dropped. Each may round `extra` more times."""
    return roundoff_of_sums(values, values.shape[axis] + extra, lambda array: array.sum(axis))


def roundoff_of_products(a: Array, b: Array, extra: int = 0) -> Array:
    """Bounds the matrix product `a @ b`. Its terms are alike only where both their factors are."""
    terms = a.shape[-1] + extra
    rows = _alike(a, terms, lambda array: array.sum(-1, keepdims=True))
    if not (rows > DEVIATIONS * math.sqrt(terms)).any():  # This spares a pass over the weights.
        return np.asarray(sum_roundoff(terms))
    columns = _alike(b, terms, lambda array: array.sum(-2, keepdims=True))
    most = np.maximum((a != 0).sum(-1, keepdims=True), (b != 0).sum(-2, keepdims=True))
    return _roundoff(terms, rows * columns / np.maximum(most, 1))


def _roundoff(terms: int, alike: Array) -> Array:
    roundings = np.minimum(terms, np.hypot(DEVIATIONS * math.sqrt(terms), alike))
    return np.asarray(roundings * UNIT_ROUNDOFF)


def _alike(values: Array, terms: int, total: Total) -> Array:
    """Counts the terms of each sum that round the same way.

    The last place of a sum of n similar terms is worth up to 2·n·u of one term, and a term's
    rounding error repeats with that period. So each term becomes a unit vector that turns once in
    a period. Those of equal or nearly equal terms add up to their number, and others to about √n.
    """
    most = np.zeros(())
    if terms <= DEVIATIONS**2:  # So short a sum is allowed its worst case anyway.
        return most
    sizes = np.abs(widen(values))
    rounds = (sizes > 0) & (sizes < np.inf)
    turns = np.log(np.where(rounds, sizes, 1)) / (2 * terms * UNIT_ROUNDOFF)
    angles = np.asarray(2 * np.pi * (turns - np.rint(turns)), np.float32)
    for harmonic in range(1, _HARMONICS + 1):
        parts = (total(wave(harmonic * angles) * rounds) for wave in (np.cos, np.sin))
        most = np.maximum(most, np.hypot(*parts))
    return most
