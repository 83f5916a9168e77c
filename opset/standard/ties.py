"""Results that floats decide, such as rounded integers and indices. A tie may go either way.

Two candidates tie if the errors of what they are computed from can change which one wins. These
functions serve the `decide` of a bound. docs/numerics.md has the rules.
"""

from collections.abc import Callable

import numpy as np

from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.standard.bounds import Outcome


def stepped(
    step: Callable[[Array], Array], real: Array, margin: Array, observed: Array | None
) -> Outcome:
    """Settles `step(real)` for a monotonic step function, if `real` may be off by `margin`.

    An observed element is right if it lies between the steps at the two ends of that interval.
    They differ only at a tie.
    """
    value = np.asarray(step(real))
    margin = np.where(np.isfinite(real), margin, 0)
    ends = widen(step(real - margin)), widen(step(real + margin))
    low, high = np.minimum(*ends), np.maximum(*ends)
    if observed is None or observed.shape != value.shape:
        reach = np.maximum(high - widen(value), widen(value) - low)
        return Outcome(value, np.where(low < high, reach, 0))
    right = (low <= widen(observed)) & (widen(observed) <= high)
    return Outcome(np.where(right, observed.astype(value.dtype), value))


def ranked(
    scores: Array,
    margin: Array | None,
    expected: Array,
    observed: Array | None,
    *,
    ordered: bool = True,
) -> Array:
    """Settles the indices of the largest scores along the last axis, each within its `margin`.

    An observed row is right if some scores within those margins rank that way. Unless `ordered`,
    only its set of indices counts. Equal scores tie, and a NaN may rank anywhere. Raises Declined
    for an unobserved row that the margins leave in doubt.
    """
    high, low = (scores, scores) if margin is None else (scores + margin, scores - margin)
    if observed is None or observed.shape != expected.shape or observed.dtype.kind not in "iu":
        if margin is not None:
            certain = _outranks(low, high, expected, np.greater, ordered=True)
            exact = ~np.broadcast_to(margin, scores.shape).any(-1)
            decline_if(not (certain | exact).all(), "it meets a tie that was not recorded")
        return expected
    inside = ((observed >= 0) & (observed < scores.shape[-1])).all(-1)
    distinct = (np.diff(np.sort(observed, -1), axis=-1) != 0).all(-1)
    tried = np.where((inside & distinct)[..., None], observed, expected).astype(expected.dtype)
    right = _outranks(high, low, tried, np.greater_equal, ordered=ordered)
    right |= np.isnan(scores).any(-1)
    return np.where(right[..., None], tried, expected)


def _outranks(own: Array, rival: Array, chosen: Array, beats: np.ufunc, *, ordered: bool) -> Array:
    """Returns for each row whether every chosen element beats all that rank after it.

    An element counts with its `own` score as the winner, and with its `rival` one as the loser.
    """
    if not chosen.shape[-1]:
        return np.ones(chosen.shape[:-1], bool)
    winners = np.take_along_axis(own, chosen, -1)
    left = np.ones(own.shape, bool)
    np.put_along_axis(left, chosen, False, -1)
    right = (beats(winners.min(-1, keepdims=True), rival) | ~left).all(-1)
    if ordered:
        weakest = np.minimum.accumulate(winners, -1)[..., :-1]
        right &= beats(weakest, np.take_along_axis(rival, chosen, -1)[..., 1:]).all(-1)
    return np.asarray(right)
