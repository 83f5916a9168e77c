"""Evaluates LSTM, GRU and RNN in float64, for all examples and units of a step at once.

As in ORT, Y is zero after the end of a sequence, and so is the last state of an empty one.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.recurrent.layer import LENGTHS, B, Cell, Layer, P, R, W, X


class Weights(NamedTuple):
    """The weights of one direction, as arrays or with errors. Both matrices are transposed."""

    w: Any
    r: Any
    w_bias: Any
    r_bias: Any
    peepholes: Any  # None without them.


def advance(
    layer: Layer, functions: Sequence[Callable[[Any], Any]], weights: Weights, x: Any, *state: Any
) -> list[Any]:
    """Returns the state after one step. Gates are in ONNX's order: i, o, f, c, and z, r, h."""
    h, gate = state[0], functions[0]
    units, fed = h.shape[-1], x @ weights.w + weights.w_bias

    def part(value: Any, index: int) -> Any:
        return value[..., index * units : (index + 1) * units]

    if layer.cell is Cell.RNN:
        return [gate(fed + h @ weights.r + weights.r_bias)]
    if layer.cell is Cell.GRU:

        def recurrent(value: Any, index: int) -> Any:
            return value @ part(weights.r, index) + part(weights.r_bias, index)

        z, r = (gate(part(fed, index) + recurrent(h, index)) for index in (0, 1))
        reset = r * recurrent(h, 2) if layer.linear_before_reset else recurrent(r * h, 2)
        return [(1 - z) * functions[1](part(fed, 2) + reset) + z * h]

    sums = fed + h @ weights.r + weights.r_bias

    def gated(index: int, c: Any) -> Any:
        plain = part(sums, index)
        return gate(
            plain if weights.peepholes is None else plain + part(weights.peepholes, index) * c
        )

    i = gated(0, state[1])
    f = 1 - i if layer.input_forget else gated(2, state[1])
    c = f * state[1] + i * functions[1](part(sums, 3))
    return [gated(1, c) * functions[2](c), c]


@dataclasses.dataclass(frozen=True)
class Direction:
    """One direction of a layer, with the steps of each sequence in the order that it takes them."""

    layer: Layer
    index: int
    inputs: Sequence[Array | None]  # Those of the node, with an item for every place.

    @property
    def x(self) -> Array:
        return self.ordered(self._time_first(self._required(X)))

    @property
    def weights(self) -> Weights:
        w, r = self._required(W)[self.index], self._required(R)[self.index]
        require(len(w) == len(r) == self.layer.gates * r.shape[1], "W and R do not fit its gates")
        b, p = self.inputs[B], self.inputs[P]
        biases = np.zeros((2, len(r))) if b is None else b[self.index].reshape(2, len(r))
        return Weights(w.T, r.T, biases[0], biases[1], None if p is None else p[self.index])

    @property
    def initial_state(self) -> list[Array]:
        zeros = np.zeros((len(self.lengths), self._required(R).shape[2]))
        given = (self.inputs[index] for index in self.layer.initial_states)
        return [zeros if each is None else self._time_first(each)[self.index] for each in given]

    @property
    def lengths(self) -> Array:
        steps, examples = self._time_first(self._required(X)).shape[:2]
        lengths = np.full(examples, steps) if (given := self.inputs[LENGTHS]) is None else given
        require(((lengths >= 0) & (lengths <= steps)).all(), "a sequence length is out of range")
        return lengths

    def ordered(self, steps: Array) -> Array:
        """Reverses each sequence within its length, if this direction does. That undoes itself."""
        if not self.layer.backwards[self.index]:
            return steps
        times, lengths = np.arange(len(steps))[:, None], self.lengths
        sources = np.where(times < lengths, lengths - 1 - times, times)
        return np.asarray(steps[sources, np.arange(len(lengths))])

    def own_steps(self, y: Array) -> Array:
        """Returns this direction's part of Y."""
        part = y[:, :, self.index] if self.layer.batch_first else y[:, self.index]
        return self.ordered(self._time_first(part))

    def recur(
        self, step: Callable[[int, Array, list[Array]], list[Array]], state: list[Array]
    ) -> list[Array]:
        """Returns Y and the last state. A state may have further axes in front, which Y keeps."""
        x, lengths = self.x, self.lengths[:, None]
        y = np.zeros((len(x), *state[0].shape))
        for time in range(lengths.max(initial=0)):
            new, going = step(time, x[time], state), time < lengths
            state = [np.where(going, *pair) for pair in zip(new, state, strict=True)]
            y[time] = np.where(going, new[0], 0)
        return [np.moveaxis(y, 0, -3), *(np.where(lengths > 0, each, 0) for each in state)]

    def _required(self, index: int) -> Array:
        array = self.inputs[index]
        require(array is not None and array.ndim == 3, f"input {index} must have three axes")
        return widen(np.asarray(array))

    def _time_first(self, array: Array) -> Array:
        return array.swapaxes(0, 1) if self.layer.batch_first else array


def directions(layer: Layer, inputs: Sequence[Array | None]) -> list[Direction]:
    padded = [*inputs, *[None] * (P + 1 - len(inputs))]
    return [Direction(layer, index, padded) for index in range(len(layer.backwards))]


def joined(parts: Sequence[Direction], results: Sequence[Sequence[Array]]) -> list[Array]:
    """Lays out what `recur` gave for each direction as the node's outputs."""
    y = np.stack([part.ordered(each[0]) for part, each in zip(parts, results, strict=True)], 1)
    states = [np.stack(each) for each in list(zip(*results, strict=True))[1:]]
    if parts[0].layer.batch_first:
        return [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)]
    return [y, *states]


def evaluate(cell: Cell, call: Call) -> list[Array]:
    parts = directions(Layer.of(cell, call.attributes), call.inputs)
    return joined(parts, list(map(_run, parts)))


def _run(part: Direction) -> list[Array]:
    layer, weights = part.layer, part.weights
    functions = layer.activations[part.index]
    return part.recur(
        lambda time, x, state: advance(layer, functions, weights, x, *state), part.initial_state
    )
