"""Measures how far rounding can move one output, from runs with random errors."""

import dataclasses
import math

import numpy as np

from ortgrad.opset.core.numerics import DEVIATIONS, Array, is_float, rounding_error, widen
from ortgrad.tools.compare import compare
from ortgrad.tools.report import Element, OutputResult
from ortgrad.tools.validate.whole_run.noise import GAIN

# An element is allowed this multiple of its largest change. The errors are already drawn GAIN times
# too large, so together that makes the usual number of deviations.
_MARGIN = DEVIATIONS / GAIN


class Allowance:
    """Allows each element of an output a multiple of its largest change in any run so far."""

    def __init__(self, name: str, expected: Array) -> None:
        self._name, self._expected = name, expected
        self._is_real = is_float(expected.dtype)
        self._reach = np.zeros(expected.shape)

    def include(self, result: Array) -> None:
        """Widens the allowance by the result of one more run with random errors."""
        change = self._distance(result, self._expected)
        self._reach = np.maximum(self._reach, np.where(np.isnan(change), np.inf, change))

    def judge(self, got: Array, around: Array | None = None) -> OutputResult:
        """Compares `got` with the exact run's output, or with `around` if that is given."""
        expected = self._expected if around is None else around
        if got.shape != expected.shape:
            return self._broken(compare(got, expected, 0).detail)
        # Any value passes where the exact run has a NaN, and a NaN passes for an infinity, because
        # runtimes differ on both.
        values, expected = widen(got), widen(expected)
        wanted = np.isfinite(expected)
        settled = np.isfinite(self._reach) & ~np.isnan(expected)
        misplaced = np.where(
            wanted, ~np.isfinite(values), settled & (values != expected) & ~np.isnan(values)
        )
        if misplaced.any():
            index = np.unravel_index(misplaced.argmax(), got.shape)
            worst = self._element(index, values, expected, 0)
            return self._broken(f"is {worst.got:.9g} at {_place(worst)}, not {worst.expected:.9g}")

        error = _relative(values[wanted] - expected[wanted], expected[wanted])
        if got.size and not (settled & wanted).any():
            return OutputResult(self._name, error, detail="rounding or a NaN can make it anything")
        judged = self._measured(got, expected, settled & wanted)
        return dataclasses.replace(judged, error=error)

    def _measured(self, got: Array, expected: Array, judged: Array) -> OutputResult:
        """Compares the errors with the allowance by three statistics, and reports the worst.

        Elements are not judged one by one, since a rare flip hits other elements in every run. The
        L2 norm sees a broad error, and the largest element a single one. The median sees what a few
        ill-conditioned elements would hide from both.
        """
        errors = np.where(judged, self._distance(got, expected), 0)
        allowed = np.where(judged, _MARGIN * self._reach, 0)
        if is_float(got.dtype):
            stored = got.dtype if got.itemsize < 4 else np.dtype(np.float32)
            allowed = np.where(judged, allowed + rounding_error(np.abs(expected), stored), 0)
        largest = allowed.max(initial=0)
        each = _ratio(errors, allowed)
        typical = each[judged & (expected != 0)]
        measures = {
            "in the L2 norm": float(_ratio(_norm(errors), _norm(allowed))),
            "in its worst element": float(_ratio(errors.max(initial=0), largest)),
            "in most of its elements": float(np.median(typical)) if typical.size else 0,
        }
        where = max(measures, key=measures.__getitem__)
        allowance = _relative(allowed[judged], expected[judged]) if self._is_real else None
        result = OutputResult(self._name, 0, ratio=measures[where], allowance=allowance)
        if result.ok:
            return result
        index = np.unravel_index(np.where(each > 1, errors, 0).argmax(), got.shape)
        worst = self._element(index, got, expected, allowed[index])
        detail = f"is further off than rounding explains {where}"
        return dataclasses.replace(result, detail=detail, worst=worst)

    def _distance(self, result: Array, expected: Array) -> Array:
        """Returns each element's error. For integers, such as indices, that is either 0 or 1."""
        if not self._is_real:
            return widen(result != expected)
        with np.errstate(all="ignore"):
            return np.where(result == expected, 0, np.abs(widen(result) - widen(expected)))

    def _broken(self, detail: str) -> OutputResult:
        return OutputResult(self._name, math.inf, ratio=math.inf, detail=detail)

    def _element(
        self, index: tuple[np.intp, ...], got: Array, expected: Array, bound: float
    ) -> Element:
        place = tuple(map(int, index))
        return Element(self._name, place, float(got[place]), float(expected[place]), float(bound))


def _place(element: Element) -> list[int]:
    return list(element.index)


def _norm(array: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array.ravel()))


def _ratio(error: Array | float, allowed: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.where(error == 0, 0, np.divide(error, allowed))


def _relative(error: Array, expected: Array) -> float:
    return _norm(error) / (_norm(expected) or 1)
