"""NonMaxSuppression. onnx.reference compares the boxes pair by pair.

A selection is right if some scores and overlaps within their errors lead to it. So equal scores may
come in either order, and a score or an overlap at its threshold may fall on either side.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.standard.bounds import Errors, Evaluation, Observed, Outcome
from ortgrad.opset.standard.call import Call

# Each of three areas rounds three times. They add up to at most three times their union, whose two
# sums round as well, and so does the quotient.
_OVERLAP_ERROR = 20 * UNIT_ROUNDOFF


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """The boxes of one example whose scores for one class may reach the threshold."""

    numbers: Array
    low: Array  # The corners, `[box, axis]`.
    high: Array
    corner_error: Array
    scores: Array
    score_error: Array

    def overlaps(self, box: int, lean: int = 0) -> Array:
        """Returns the IoU with each box. A `lean` of 1 or -1 gives the most or least it can be."""
        low, high, error = self.low, self.high, lean * self.corner_error
        sides = np.minimum(high + error, high[box] + error[box])
        sides -= np.maximum(low - error, low[box] - error[box])
        shared = np.maximum(sides, 0).prod(1)
        areas = np.maximum(high - low - 2 * error, 0).prod(1)
        union = np.maximum(areas + areas[box] - shared, shared)
        return np.where(shared > 0, shared / union, 0) * (1 + lean * _OVERLAP_ERROR)


class _Suppression:
    def __init__(self, call: Call, errors: Errors) -> None:
        self._call, self._errors = call, errors
        most, overlap, score = (call.optional(index) for index in (2, 3, 4))
        self._most = 0 if most is None else most.item()
        self._overlap = 0 if overlap is None else overlap.item()
        self._score = -np.inf if score is None else score.item()

    def selection(self) -> Array:
        rows = [
            (*key, each.numbers[box]) for key, each in self._groups() for box in self._best(each)
        ]
        return np.array(rows, np.int64).reshape(-1, 3)

    def judge(self, selection: Array) -> tuple[bool, bool]:
        """Returns whether a selection is right, and whether the errors allow no other."""
        right, certain, done = True, True, 0
        for key, each in self._groups():
            count = int(np.cumprod((selection[done:, :2] == key).all(1)).sum())
            chosen, done = selection[done : done + count, 2], done + count
            if count > max(self._most, 0) or not np.isin(chosen, each.numbers).all():
                return False, False
            verdict = self._follow(each, np.searchsorted(each.numbers, chosen))
            right, certain = right and verdict[0], certain and verdict[1]
        return right and done == len(selection), certain

    def _groups(self) -> Iterator[tuple[tuple[int, int], _Candidates]]:
        boxes, scores = self._call.x, self._call.input(1)
        score_error = np.broadcast_to(self._errors.get(1, 0.0), scores.shape)
        error = np.broadcast_to(self._errors.get(0, 0.0), boxes.shape)
        first, second = boxes[..., :2], boxes[..., 2:]
        if self._call.attributes["center_point_box"]:
            low, high = first - second / 2, first + second / 2
            rounding = UNIT_ROUNDOFF * (np.abs(first) + np.abs(second))
            error = error[..., :2] + error[..., 2:] / 2 + rounding
        else:
            low, high = np.minimum(first, second), np.maximum(first, second)
            error = np.maximum(error[..., :2], error[..., 2:])
        for example, label in np.ndindex(scores.shape[:2]):
            own, own_error = scores[example, label], score_error[example, label]
            kept = np.flatnonzero(own + own_error >= self._score)
            corners = low[example, kept], high[example, kept], error[example, kept]
            yield (example, label), _Candidates(kept, *corners, own[kept], own_error[kept])

    def _best(self, each: _Candidates) -> list[int]:
        left, chosen = each.scores > self._score, list[int]()
        for box in np.argsort(-each.scores, kind="stable").tolist():
            if len(chosen) >= self._most:
                break
            if left[box]:
                chosen.append(box)
                left &= each.overlaps(box) <= self._overlap
        return chosen

    def _follow(self, each: _Candidates, chosen: Array) -> tuple[bool, bool]:
        """Replays one group's choices, and tracks the boxes that may be, and must be, left."""
        least, most = each.scores - each.score_error, each.scores + each.score_error
        may, must, certain = np.ones(len(least), bool), least > self._score, True
        for box in chosen.tolist():
            if not may[box] or (least[must] > most[box]).any():
                return False, False
            certain &= bool(must[box])
            may[box] = must[box] = False
            certain &= not (most[may] > least[box]).any()
            may &= least <= most[box]  # A better box was passed over, so it had been suppressed.
            may &= each.overlaps(box, -1) <= self._overlap
            must &= each.overlaps(box, 1) <= self._overlap
        full = len(chosen) >= self._most
        return full or not must.any(), certain and (full or not may.any())


def non_max_suppression(call: Call) -> list[Array]:
    return [_Suppression(call, {}).selection()]


def outcome(node: Evaluation, errors: Errors, observed: Observed) -> list[Outcome]:
    suppression, expected, seen = _Suppression(node.call, errors), node.outputs[0], observed.get(0)
    if seen is None:
        certain = not errors.keys() & {0, 1} or suppression.judge(expected)[1]
        decline_if(not certain, "it meets a tie that was not recorded")
        return [Outcome(expected)]
    fits = seen.shape[1:] == (3,) and seen.dtype.kind == "i"
    differs = fits and not np.array_equal(seen, expected)
    return [Outcome(seen if differs and suppression.judge(seen)[0] else expected)]
