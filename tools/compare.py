"""Compares a result with the float64 reference."""

import dataclasses
import math

import ml_dtypes
import numpy as np

from ortgrad.opset.core.numerics import Array, is_float, is_number, widen
from ortgrad.tools.text import mismatch


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """Holds the result of comparing a tensor with its reference.

    `ratio` is the worst error over its bound. It is infinite for a wrong shape, NaN or Inf.
    """

    ratio: float
    detail: str
    worst: tuple[tuple[int, ...], float, float, float] | None = None  # Index, got, expected, bound.
    ratios: Array | None = None  # The ratio of each element, kept only if the comparison fails.

    @property
    def ok(self) -> bool:
        return self.ratio <= 1

    @property
    def rank(self) -> tuple[int, float]:
        """Returns a sort key, smallest for the closest result.

        It counts the wrong elements first, and then looks at the worst of them.
        """
        return 0 if self.ratios is None else int((self.ratios > 1).sum()), self.ratio


def compare(
    got: Array, expected: Array, bound: Array | float, judged: Array | None = None
) -> Comparison:
    """Compares each element with the reference.

    `judged` marks those that count; by default, all.
    """
    if got.shape != expected.shape:
        return Comparison(math.inf, f"has shape {list(got.shape)}, not {list(expected.shape)}")
    if got.size == 0:
        return Comparison(0, "is empty")
    largest = float(ml_dtypes.finfo(got.dtype).max) if is_float(got.dtype) else math.inf
    # Float64 cannot tell large integers apart, but unequal ones differ by at least 1.
    least = got != expected if got.dtype.kind in "iu" and expected.dtype.kind in "iu" else False
    values, expected, bounds = widen(got), widen(expected), np.broadcast_to(bound, got.shape)
    with np.errstate(all="ignore"):
        errors = np.maximum(np.abs(values - expected), least)
        same = (errors == 0) | (values == expected) & np.isinf(values)
        same |= np.isnan(values) & np.isnan(expected)
        # A value beyond the type's range is rightly rounded to infinity.
        overflows = np.isinf(values) & (np.sign(values) * expected + bounds > largest)
        ratios = np.where(same | overflows, 0, errors / bounds)
    ratios = np.where(np.isnan(ratios), math.inf, ratios)
    if judged is not None:
        ratios = np.where(judged, ratios, 0)
    worst = np.unravel_index(ratios.argmax(), ratios.shape)
    place = tuple(map(int, worst))
    element = place, float(values[worst]), float(expected[worst]), float(bounds[worst])
    detail = mismatch(*element[1:], place)
    ratio = float(ratios[worst])
    return Comparison(ratio, detail, element, None if ratio <= 1 else ratios)


def is_numeric(array: object) -> bool:
    """Returns whether this is an array of floats, integers or booleans, which can be compared."""
    return isinstance(array, np.ndarray) and is_number(array.dtype)


def relative_error(got: Array, expected: Array) -> float:
    """Returns ‖got - expected‖ / ‖expected‖, or infinity if they differ in shape, NaN or Inf."""
    if got.shape != expected.shape:
        return math.inf
    got, expected = widen(got), widen(expected)
    finite = np.isfinite(expected)
    if not np.isfinite(got[finite]).all():
        return math.inf
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    error = float(np.linalg.norm(got[finite] - expected[finite]))
    return error / (float(np.linalg.norm(expected[finite])) or 1)
