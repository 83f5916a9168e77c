"""Compares a claimed gradient with a finite difference, for any function of one flat vector.

A probe moves all of x along one random direction v, and gets the change Jv of every output from a
central difference. For a random dy, the claimed gradient g must then satisfy g·v = dy·Jv.
docs/gradients.md derives the steps and the tolerance.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from ortgrad.graphs.reference.evaluate import NoReference
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import DEVIATIONS, FLUSHED, UNIT_ROUNDOFF, Array

EPSILON = float(np.finfo(np.float64).eps)
# This is the relative error allowed to a reference's output: a few roundings. A larger error shows
# in the higher differences.
_NOISE = 4 * EPSILON
# An output counts as smooth if its higher differences are below this share of its change. At a kink
# they are as large as the change itself, and where the function is smooth they are smaller by the
# square of the step. Any share in between tells the two apart, and none affects the tolerance.
_RESOLVED = 1e-3
# The direction and dy are drawn again this often if parts of the gradient are NaN or infinite.
_ATTEMPTS = 3
# For each element of x and of the outputs, a probe holds up to about a dozen float64 numbers.
_PROBE_BYTES = 96

Pullback = Callable[[Array], Array]


class Differentiable(Protocol):
    """A function of one flat vector, together with the gradient that is claimed for it."""

    @property
    def operations(self) -> int:
        """Returns the number of nodes that compute the gradient."""

    @property
    def unit(self) -> float:
        """Returns the size of the terms that an output may be a small difference of."""

    def value(self, x: Array) -> Array: ...

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        """Returns the value at x, and the function from dy to the claimed gradient there."""

    def constant_error(self, x: Array, dy: Array, direction: Array) -> float:
        """Returns how far rounding the gradient's constants to float32 can move g·v."""


@dataclasses.dataclass(frozen=True)
class WrongElement:
    index: int
    got: float
    expected: float
    bound: float


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """Holds the result along one direction. `claimed` is g·v, and `measured` is dy·Jv."""

    function: Differentiable
    x: Array
    direction: Array
    dy: Array
    gradient: Array
    claimed: float
    measured: float
    tolerance: float
    conclusive: bool  # Whether any output's change could be measured.

    @property
    def ratio(self) -> float:
        if not math.isfinite(self.claimed):
            return math.inf
        gap = abs(self.claimed - self.measured)
        return gap / self.tolerance if gap else 0

    def wrong_element(self) -> WrongElement:
        """Finds one element of the gradient that is wrong, by bisection.

        The direction is halved until one element is left, keeping the half that is further off.
        """
        y, (kept,) = self.function.value(self.x), np.nonzero(self.direction)
        gap = self.claimed - self.measured
        while len(kept) > 1:
            first, second = np.array_split(kept, 2)
            part = _only(self.direction, first)
            change = self.function.value(self.x + part) - self.function.value(self.x - part)
            first_gap = _dot(part, self.gradient) - _dot(self.dy, change) / 2
            in_first = abs(first_gap) >= abs(gap - first_gap)
            kept, gap = (first, first_gap) if in_first else (second, gap - first_gap)
        index, step = int(kept[0]), float(self.direction[kept[0]])
        stencil = _Stencil.of(self.function, self.x, y, _only(self.direction, kept))
        moved = np.where(stencil.change == 0, 0, self.dy)
        bound = DEVIATIONS * _norm(moved, stencil.error(self.function)) / abs(step)
        expected = _dot(self.dy, stencil.change) / step
        return WrongElement(index, float(self.gradient[index]), expected, bound)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stencil:
    """Holds each output's finite differences, from its values at x, x ± v and x ± 2v."""

    change: Array  # The central difference, which estimates Jv.
    # The third and fourth differences. They bound the estimate's error from curvature, from a kink
    # or a jump anywhere within the steps, and from rounding.
    roughness: Array
    noise: Array  # The rounding error that the differences cannot show where the values are equal.

    @classmethod
    def of(cls, function: Differentiable, x: Array, y: Array, direction: Array) -> "_Stencil":
        def odd_and_even(steps: int) -> tuple[Array, Array]:
            ahead, behind = (function.value(x + n * direction) - y for n in (steps, -steps))
            return ahead - behind, ahead + behind

        (odd, even), (far_odd, far_even) = odd_and_even(1), odd_and_even(2)
        roughness = np.abs(far_odd - 2 * odd) + np.abs(far_even - 4 * even)
        return cls(odd / 2, roughness, _NOISE * (np.abs(y) + function.unit))

    @property
    def resolved(self) -> Array:
        """Marks the outputs that are finite, and smooth over the steps."""
        limit = _RESOLVED * np.abs(self.change) + self.noise
        return np.asarray(np.isfinite(self.roughness) & (self.roughness <= limit))

    def error(self, function: Differentiable) -> Array:
        return np.asarray(self.roughness + self.noise + _slack(function) * np.abs(self.change))


def require_room(elements: int) -> None:
    """Raises NoReference if a probe of so many elements would not fit in memory.

    The probe is then left out, so that the other verdicts are not lost.
    """
    try:
        require_memory("a finite difference", elements * _PROBE_BYTES)
    except InputError as error:
        raise NoReference(str(error)) from error


def probe(function: Differentiable, x: Array, steps: Array, random: np.random.Generator) -> Probe:
    """Compares the claimed gradient with a finite difference along one random direction.

    Each element of x moves by up to its step. An element stays where it is if its own rounding
    would hide that step.
    """
    y, pullback = function.linearize(x)
    steps = np.where(_NOISE * np.abs(x) <= _RESOLVED * steps, steps, 0)
    for _ in range(_ATTEMPTS):
        # Taking the direction from the rounded sum makes it the one that is really applied.
        direction = np.where(steps > 0, (x + steps * _signs(random, x.size)) - x, 0)
        stencil = _Stencil.of(function, x, y, direction)
        weights, floor = _weights(function, stencil)
        dy = weights * _signs(random, y.size)
        gradient = pullback(dy)
        (broken,) = np.nonzero(~np.isfinite(gradient) & (direction != 0))
        if not broken.size:
            break
        lone = _only(direction, random.choice(broken, 1))
        alone = _Stencil.of(function, x, y, lone)
        if alone.resolved.all():
            claimed, measured = _dot(lone, gradient), _dot(dy, alone.change)
            return Probe(function, x, lone, dy, gradient, claimed, measured, 0, conclusive=True)
        steps = np.where(np.isfinite(gradient), steps, 0)  # No derivative exists there.
    else:
        return Probe(function, x, direction, dy, gradient, 0, 0, 0, conclusive=False)

    claimed, measured = _dot(direction, gradient), _dot(dy, stencil.change)
    tolerance = DEVIATIONS * (
        _norm(dy, stencil.error(function) + floor)
        + _slack(function) * _norm(direction, gradient)
        + _NOISE * _norm(np.where(direction == 0, 0, x), gradient)
    )
    if abs(claimed - measured) > tolerance:
        tolerance += function.constant_error(x, dy, direction)
    scale = np.maximum(np.abs(stencil.change), function.unit * np.abs(direction).max())
    conclusive = bool((stencil.resolved & (stencil.noise <= _RESOLVED * scale)).any())
    return Probe(function, x, direction, dy, gradient, claimed, measured, tolerance, conclusive)


def beside(x: Array, steps: Array, sizes: Array | float, random: np.random.Generator) -> Array:
    """Returns a point near x that has the same signs, and no element on a kink or in a tie.

    The distance is the geometric mean of an element's step and its size. It is drawn from an
    exponential distribution, because then the largest of any number of ties stands clear.
    """
    distances = np.sqrt(steps * sizes) * random.exponential(size=x.size)
    return np.where(np.isfinite(x), x + np.where(x < 0, -distances, distances), x)


def _weights(function: Differentiable, stencil: _Stencil) -> tuple[Array, float]:
    """Returns the size of dy for each output, and the error that is allowed to a typical one.

    An output at a kink gets no weight. The others are weighted so that they all add the same to the
    tolerance, and no large or noisy output hides the rest.
    """
    resolved = stencil.resolved
    changes = np.abs(stencil.change[resolved & (stencil.change != 0)])
    floor = _slack(function) * float(np.median(changes) if changes.size else 0) + FLUSHED
    weights = np.where(resolved, 1 / (stencil.error(function) + floor), 0)
    return weights / (weights.max(initial=0) or 1), floor


def _slack(function: Differentiable) -> float:
    """Returns the relative error that is allowed to the gradient's own arithmetic.

    A gradient graph is made for float32, so each of its nodes may cost one float32 rounding.
    """
    return math.sqrt(function.operations + 1) * UNIT_ROUNDOFF


def _signs(random: np.random.Generator, count: int) -> Array:
    """Returns random signs times sizes from a half to one, so no element is nearly left out."""
    draws = random.random(count) - 0.5
    return np.asarray(draws + np.copysign(0.5, draws))


def _only(direction: Array, kept: Array) -> Array:
    part = np.zeros_like(direction)
    part[kept] = direction[kept]
    return part


def _terms(weights: Array, values: Array) -> Array:
    """Multiplies values by weights. A weight of zero gives zero, even for a NaN."""
    return np.multiply(weights, values, out=np.zeros(weights.shape), where=weights != 0)


def _dot(weights: Array, values: Array) -> float:
    return float(_terms(weights, values).sum())


def _norm(weights: Array, values: Array) -> float:
    """Returns the L2 norm of the weighted values.

    They are scaled first, which keeps their squares from overflowing or vanishing.
    """
    terms = _terms(weights, values)
    scale = float(np.abs(terms).max(initial=0)) or 1
    return scale * float(np.linalg.norm(terms / scale))
