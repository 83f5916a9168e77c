"""Bounds the error of LSTM, GRU and RNN, in a way that stays useful on long sequences.

One step has a running bound through its products, sums and activations. If the runtime's Y is
known, each step starts from the Y before it, so errors are not carried, except in an LSTM's cell,
which the forget gate damps. Otherwise probes measure how far the layer carries each step's errors.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortgrad.opset.core.numerics import DEVIATIONS, UNIT_ROUNDOFF, Array, rounding_error
from ortgrad.opset.core.probes import PROBES, Probes, reach
from ortgrad.opset.core.sums import roundoff_of_products
from ortgrad.opset.standard.bounds import Errors, Evaluation
from ortgrad.opset.standard.recurrent.activations import Activation
from ortgrad.opset.standard.recurrent.layer import LENGTHS, Cell, Layer
from ortgrad.opset.standard.recurrent.reference import (
    Direction,
    Weights,
    advance,
    directions,
    joined,
)

_FLOAT32 = np.dtype(np.float32)
# A gate's sum also holds two biases and a peephole.
_OTHER_TERMS = 3


@dataclasses.dataclass(frozen=True)
class _Inexact:
    """An array and a bound on its error, under float32 arithmetic."""

    value: Array
    error: Array
    terms: int = 0  # For a matrix of weights, the length of the sums that its products join.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def __getitem__(self, index: Any) -> "_Inexact":
        return _Inexact(self.value[index], self.error[index], self.terms)

    def __add__(self, other: "_Inexact") -> "_Inexact":
        return _rounded(self.value + other.value, self.error + other.error)

    def __rsub__(self, number: float) -> "_Inexact":
        return _rounded(number - self.value, self.error)

    def __mul__(self, other: "_Inexact") -> "_Inexact":
        spread = self.error * (np.abs(other.value) + other.error) + np.abs(self.value) * other.error
        return _rounded(self.value * other.value, spread)

    def __matmul__(self, other: "_Inexact") -> "_Inexact":
        a, b = np.abs(self.value), np.abs(other.value)
        error = roundoff_of_products(a, b, extra=other.terms - len(b)) * (a @ b)
        if self.error.any():
            error = error + _spread(self.error, b + other.error)
        if other.error.any():
            error = error + _spread(a, other.error)
        return _Inexact(self.value @ other.value, error)


def _rounded(value: Array, error: Array) -> _Inexact:
    return _Inexact(value, error + UNIT_ROUNDOFF * np.abs(value))


def _spread(a: Array, b: Array) -> Array:
    """Bounds a product of which one factor holds errors, which partly cancel."""
    return np.asarray(np.minimum(a @ b, DEVIATIONS * np.sqrt(a**2 @ b**2)))


def _applied(function: Activation, x: _Inexact) -> _Inexact:
    y = function(x.value)
    ends = np.stack([function(x.value - x.error), function(x.value + x.error)])
    return _Inexact(y, reach(ends, y) + function.error(y))


class _BoundedDirection:
    """Runs one direction. Each tensor of its state is a stack of a value and its bound."""

    def __init__(self, part: Direction, errors: Direction, stored: np.dtype[Any]) -> None:
        self._part, self._stored, self._x_errors = part, stored, errors.x
        self._functions = part.layer.activations[part.index]
        self._first = list(
            map(np.stack, zip(part.initial_state, errors.initial_state, strict=True))
        )
        self._exact, off = part.weights, errors.weights
        w, r, w_bias, r_bias, peepholes = self._exact
        terms = len(w) + len(r) + _OTHER_TERMS
        # A bias may start the sum, and is then rounded with every term.
        share = terms * UNIT_ROUNDOFF
        self._weights = Weights(
            _Inexact(w, off.w, terms),
            _Inexact(r, off.r, terms),
            _Inexact(w_bias, off.w_bias + share * np.abs(w_bias)),
            _Inexact(r_bias, off.r_bias + share * np.abs(r_bias)),
            None if peepholes is None else _Inexact(peepholes, off.peepholes),
        )

    def following(self, y: Array) -> list[Array]:
        """Starts each step from the recorded one before it."""
        steps = self._part.own_steps(y).astype(np.float64)

        def step(time: int, x: Array, state: list[Array]) -> list[Array]:
            if time:  # The runtime may have gone on with more bits than it gave out.
                h = steps[time - 1]
                state = [np.stack([h, self._storage_error(h)]), *state[1:]]
            return self._step(time, x, state)

        return self._part.recur(step, self._first)

    def alone(self) -> list[Array]:
        """Takes the running bound, which is the tighter at first, or else that of the probes."""
        running, probed = self._part.recur(self._step, self._first), self._probed()
        return [np.stack([a[0], np.fmin(a[1], b[1])]) for a, b in zip(running, probed, strict=True)]

    def _probed(self) -> list[Array]:
        probes = Probes()
        copies = [np.broadcast_to(each[0], (PROBES, *each.shape[1:])) for each in self._first]

        def step(time: int, x: Array, state: list[Array]) -> list[Array]:
            if time:  # The copies carry the errors of earlier steps.
                state = [np.stack([value, np.zeros_like(value)]) for value, _ in state]
            state = self._step(time, x, state)
            moved = advance(self._part.layer, self._functions, self._exact, x, *copies)
            for index, (value, error) in enumerate(state):
                copies[index] = probes.disturbed(index, moved[index], error)
                error += reach(moved[index], value)
            return state

        return self._part.recur(step, self._first)

    def _step(self, time: int, x: Array, state: list[Array]) -> list[Array]:
        functions = [functools.partial(_applied, each) for each in self._functions]
        inputs = _Inexact(x, self._x_errors[time]), *(_Inexact(*each) for each in state)
        results = advance(self._part.layer, functions, self._weights, *inputs)
        return [np.stack([r.value, r.error + self._storage_error(r.value)]) for r in results]

    def _storage_error(self, value: Array) -> Array:
        if self._stored == _FLOAT32:
            return np.zeros_like(value)
        return rounding_error(np.abs(value), self._stored)


def bounded(
    layer: Layer,
    inputs: Sequence[Array | None],
    errors: Errors,
    y: Array | None = None,
    stored: np.dtype[Any] = _FLOAT32,
) -> tuple[list[Array], list[Array]]:
    """Returns the outputs and their bounds, for inputs with these errors.

    `y` is the first output as the runtime gave it, and `stored` the narrowest type that it may keep
    its state in.
    """
    offsets = [
        array
        if array is None or index == LENGTHS
        else np.broadcast_to(errors.get(index, 0.0), array.shape)
        for index, array in enumerate(inputs)
    ]
    parts, results = directions(layer, inputs), []
    for part, offset in zip(parts, directions(layer, offsets), strict=True):
        run = _BoundedDirection(part, offset, stored)
        results.append(run.alone() if y is None else run.following(y))
    values, bounds = ([[each[half] for each in result] for result in results] for half in (0, 1))
    return joined(parts, values), joined(parts, bounds)


def error(cell: Cell, node: Evaluation, errors: Errors | None = None) -> list[Array]:
    """Bounds the layer's arithmetic and, if there are any, the errors of its inputs with it."""
    _, bounds = bounded(Layer.of(cell, node.attributes), node.inputs, errors or {})
    # An omitted output may be given as an empty array.
    return [
        bound if y.size else np.zeros(()) for y, bound in zip(node.outputs, bounds, strict=False)
    ]
