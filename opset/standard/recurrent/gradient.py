"""The gradient of LSTM, GRU and RNN: backpropagation through time, as one Scan for each direction.

Y holds the state before every step, so the gates of all steps are computed again in large
products. Only an LSTM's cell needs a forward Scan. What is left to run backwards is linear, with
factors that are known by then, so its body is a few products. It gives the gradient of each step's
gates, from which those of X and the weights are again single products.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Operand
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.recurrent.layer import (
    INITIAL_C,
    INITIAL_H,
    LENGTHS,
    B,
    Cell,
    Layer,
    P,
    R,
    W,
    X,
)

# ORT gives these functions an alpha and a beta of zero, where ONNX has other defaults. In an RNN,
# older versions do so for all functions.
_NO_DEFAULTS_IN_ORT = ("affine", "scaledtanh", "thresholdedrelu")


@dataclasses.dataclass(frozen=True)
class _Gates:
    """What a cell's backward pass gives. A tensor of steps has the shape [time, batch, width]."""

    fed: ir.Value  # The gradient of X·Wᵀ at each step.
    r: ir.Value  # The gradients of R, of its bias if that differs from W's, and of the peepholes.
    initial: Sequence[ir.Value]
    r_bias: ir.Value | None = None
    peepholes: ir.Value | None = None


def gradient(cell: Cell, op: GradientBuilder, node: Node, *arriving: ir.Value | None) -> Gradients:
    layer = Layer.of(cell, node.attributes)
    for function in (each for own in layer.activations for each in own):
        differs = cell is Cell.RNN or function.name in _NO_DEFAULTS_IN_ORT
        require(
            not (differs and function.uses_defaults),
            f"runtimes differ on the defaults of {function.name}; "
            "set activation_alpha and activation_beta",
        )
    parts = [
        _Direction(op, node, layer, index).backward(*arriving)
        for index in range(len(layer.backwards))
    ]
    dx = parts[0][X] if len(parts) == 1 else parts[0][X] + parts[1][X]
    gradients: list[ir.Value | None] = [op.transpose(dx, _time_first(layer))]
    for index, value in enumerate(node.inputs[1:], 1):
        if value is None or index == LENGTHS:
            gradients.append(None)
            continue
        axis = int(layer.batch_first and index in layer.initial_states)
        each = [op("Unsqueeze", part[index], [axis]) for part in parts]
        gradients.append(each[0] if len(each) == 1 else op("Concat", *each, axis=axis))
    return gradients


def _time_first(layer: Layer) -> tuple[int, ...]:
    return (1, 0, 2) if layer.batch_first else (0, 1, 2)


class _Direction:
    """Differentiates one direction, with each sequence in the order that it takes the steps.

    Steps after the end of a sequence get no gradient, so they pass none on.
    """

    def __init__(self, op: GradientBuilder, node: Node, layer: Layer, index: int) -> None:
        self._op, self._node, self._layer, self._index = op, node, layer, index
        self._functions = layer.activations[index]
        units = node.attributes.get("hidden_size") or op.sizes(node.input(R))[-1]
        if not isinstance(units, int):
            raise InputError("attribute hidden_size is required")
        self._units = units

        x, lengths = op.transpose(op.widen(node.x), _time_first(layer)), node.optional(LENGTHS)
        self._lengths = lengths and op.cast(lengths, ir.DataType.INT64)
        # The number of steps that each sequence has left, as [time, batch, 1].
        self._left = None
        if self._lengths is not None:
            times = op("Range", 0, op("Squeeze", op.shape(x, [0])), 1)
            self._left = op("Unsqueeze", self._lengths, [1]) - op("Unsqueeze", times, [1, 2])
        self._x = self._within(self._ordered(x))  # Padding may hold anything, even NaN.
        self._state_shape = op.concat(op.shape(x, [1]), [units])
        self._w, self._r = self._own(node.input(W)), self._own(node.input(R))
        self._h = self._before(self._initial(INITIAL_H), self._own_steps(node.y))

    def backward(self, *arriving: ir.Value | None) -> dict[int, ir.Value]:
        """Returns this direction's share of each input's gradient, by the input's place."""
        op, (dy, d_last_h, d_last_c) = self._op, [*arriving, None, None][:3]
        dy = dy and self._within(self._own_steps(dy))
        last_h, more = self._entering(d_last_h)
        dy = dy + more if dy and more else dy or more or op.expand_like(0.0, self._h)
        if self._layer.cell is Cell.LSTM:
            found = self._lstm(dy, last_h, d_last_c)
        else:
            found = (self._gru if self._layer.cell is Cell.GRU else self._rnn)(dy, last_h)
        w_bias = self._total(found.fed)
        gradients = {
            X: self._ordered(op("MatMul", found.fed, self._w)),
            W: self._outer(found.fed, self._x),
            R: found.r,
            B: op.concat(w_bias, found.r_bias or w_bias),
            **dict(zip(self._layer.initial_states, found.initial, strict=True)),
        }
        return gradients | ({P: found.peepholes} if found.peepholes else {})

    def _rnn(self, dy: ir.Value, last_h: ir.Value) -> _Gates:
        op, (function,) = self._op, self._functions
        sums = self._sums()
        slope = function.slope(op, sums, function.node(op, sums))

        def step(dh: ir.Value, dy: ir.Value, slope: ir.Value) -> list[ir.Value]:
            d_sums = (dh + dy) * slope
            return [op("MatMul", d_sums, self._r), d_sums]

        dh, d_sums = self._scan(step, [last_h], [dy, slope], backwards=True)
        return _Gates(d_sums, self._outer(d_sums, self._h), [dh])

    def _gru(self, dy: ir.Value, last_h: ir.Value) -> _Gates:
        op, (gate, candidate), h, units = self._op, self._functions, self._h, self._units
        w_bias, r_bias = self._biases()
        fed = self._pieces(self._linear(self._x, self._w, w_bias), 3)
        weights = op.several(2, "Split", self._r, [2 * units, units])
        biases = op.several(2, "Split", r_bias, [2 * units, units]) if r_bias else [None, None]
        recurrent = self._pieces(self._linear(h, weights[0], biases[0]), 2)
        z_sums, r_sums = fed[0] + recurrent[0], fed[1] + recurrent[1]
        z, r = gate.node(op, z_sums), gate.node(op, r_sums)
        linear_first = self._layer.linear_before_reset
        product = self._linear(h if linear_first else (reset := r * h), weights[1], biases[1])
        n_sums = fed[2] + (r * product if linear_first else product)
        n = candidate.node(op, n_sums)
        # Each of these turns the gradient of a step's result into that of a gate's sum.
        to_z = (h - n) * gate.slope(op, z_sums, z)
        to_n = (1.0 - z) * candidate.slope(op, n_sums, n)
        r_slope = gate.slope(op, r_sums, r)

        if linear_first:

            def step(dh: ir.Value, dy: ir.Value, z: ir.Value, factors: ir.Value) -> list[ir.Value]:
                dh = dh + dy
                d_sums = self._join(dh, dh, dh) * factors
                return [op("MatMul", d_sums, self._r) + dh * z, dh]

            to_r = to_n * product * r_slope
            factors = self._join(to_z, to_r, to_n * r)
            first, dh = self._scan(step, [last_h], [dy, z, factors], backwards=True)
            dz, dr, dn = dh * to_z, dh * to_r, dh * to_n
            d_sums = self._join(dz, dr, dn * r)
            return _Gates(
                self._join(dz, dr, dn), self._outer(d_sums, h), [first], self._total(d_sums)
            )

        def reset_first(dh: ir.Value, *steps: ir.Value) -> list[ir.Value]:
            dy, z, r, to_z, to_r, to_n = steps
            dh = dh + dy
            d_reset = op("MatMul", dn := dh * to_n, weights[1])
            d_gates = self._join(dh * to_z, d_reset * to_r)
            return [op("MatMul", d_gates, weights[0]) + d_reset * r + dh * z, d_gates, dn]

        steps = [dy, z, r, to_z, h * r_slope, to_n]
        first, d_gates, dn = self._scan(reset_first, [last_h], steps, backwards=True)
        d_weights = op.concat(self._outer(d_gates, h), self._outer(dn, reset))
        return _Gates(self._join(d_gates, dn), d_weights, [first])

    def _lstm(self, dy: ir.Value, last_h: ir.Value, d_last_c: ir.Value | None) -> _Gates:
        op, (gate, candidate, squash) = self._op, self._functions
        given = self._node.optional(P)
        peepholes = self._pieces(self._own(given), 3) if given else None
        i_sums, o_sums, f_sums, g_sums = self._pieces(self._sums(), 4)
        g = candidate.node(op, g_sums)
        before, c = self._cells(i_sums, f_sums, g, peepholes)
        if peepholes:
            i_sums, o_sums = i_sums + before * peepholes[0], o_sums + c * peepholes[1]
            f_sums = f_sums + before * peepholes[2]
        (i, f), o = self._input_and_forget(i_sums, f_sums), gate.node(op, o_sums)
        squashed = squash.node(op, c)

        # These turn the gradient of h into that of o's sum, and that of c into those of the others.
        to_o = squashed * gate.slope(op, o_sums, o)
        to_g = i * candidate.slope(op, g_sums, g)
        if self._layer.input_forget:
            to_i, to_f = (g - before) * gate.slope(op, i_sums, i), op.expand_like(0.0, g)
        else:
            to_i, to_f = g * gate.slope(op, i_sums, i), before * gate.slope(op, f_sums, f)
        h_to_c, c_to_c = o * squash.slope(op, c, squashed), f
        if peepholes:
            h_to_c = h_to_c + to_o * peepholes[1]
            c_to_c = c_to_c + to_i * peepholes[0] + to_f * peepholes[2]

        def step(dh: ir.Value, dc: ir.Value, *steps: ir.Value) -> list[ir.Value]:
            dy, h_to_c, c_to_c, factors, *more = steps
            dh = dh + dy
            dc = sum(more, dc + dh * h_to_c)
            d_sums = self._join(dc, dh, dc, dc) * factors
            return [op("MatMul", d_sums, self._r), dc * c_to_c, d_sums]

        last_c, more = self._entering(d_last_c)
        steps = [dy, h_to_c, c_to_c, self._join(to_i, to_o, to_f, to_g), *filter(None, [more])]
        *initial, d_sums = self._scan(step, [last_h, last_c], steps, backwards=True)
        d_peepholes = None
        if peepholes:
            pairs = zip(self._pieces(d_sums, 4), (before, c, before), strict=False)
            d_peepholes = op.concat(*(self._total(d_sum * cells) for d_sum, cells in pairs))
        return _Gates(d_sums, self._outer(d_sums, self._h), initial, peepholes=d_peepholes)

    def _cells(
        self, i_sums: ir.Value, f_sums: ir.Value, g: ir.Value, peepholes: list[ir.Value] | None
    ) -> tuple[ir.Value, ir.Value]:
        """Returns an LSTM's cell before and after each step, of which ONNX gives only the last."""
        first = self._initial(INITIAL_C)

        def plain(c: ir.Value, f: ir.Value, added: ir.Value) -> list[ir.Value]:
            return [f * c + added] * 2

        def peeping(c: ir.Value, i_sum: ir.Value, f_sum: ir.Value, g: ir.Value) -> list[ir.Value]:
            assert peepholes is not None
            i, f = self._input_and_forget(i_sum + c * peepholes[0], f_sum + c * peepholes[2])
            return plain(c, f, i * g)

        if peepholes:
            _, cells = self._scan(peeping, [first], [i_sums, f_sums, g])
        else:
            i, f = self._input_and_forget(i_sums, f_sums)
            _, cells = self._scan(plain, [first], [f, i * g])
        cells = self._within(cells)
        return self._before(first, cells), cells

    def _input_and_forget(self, i_sums: ir.Value, f_sums: ir.Value) -> tuple[ir.Value, ir.Value]:
        i = self._functions[0].node(self._op, i_sums)
        return i, 1.0 - i if self._layer.input_forget else self._functions[0].node(self._op, f_sums)

    def _scan(
        self,
        step: Callable[..., list[ir.Value]],
        state: Sequence[ir.Value],
        steps: Sequence[ir.Value],
        *,
        backwards: bool = False,
    ) -> list[ir.Value]:
        """Adds a Scan. `step` maps the state and one of each of `steps` to state and results."""
        op = self._op
        body = op.subgraph([op.float_type] * (len(state) + len(steps)), step)
        for value in (*body.inputs, *body.outputs):
            value.dtype, value.shape = op.float_type, ir.Shape([None, None])
        return op.several(
            len(body.outputs),
            "Scan",
            *state,
            *steps,
            body=body,
            num_scan_inputs=len(steps),
            scan_input_directions=[int(backwards)] * len(steps),
            scan_output_directions=[int(backwards)] * (len(body.outputs) - len(state)),
        )

    def _sums(self) -> ir.Value:
        """Returns what enters the gates at each step, without peepholes."""
        w_bias, r_bias = self._biases()
        bias = w_bias + r_bias if w_bias and r_bias else None
        return self._linear(self._x, self._w, bias) + self._linear(self._h, self._r, None)

    def _biases(self) -> Sequence[ir.Value | None]:
        given = self._node.optional(B)
        return self._pieces(self._own(given), 2) if given else [None, None]

    def _initial(self, index: int) -> ir.Value:
        given = self._node.optional(index)
        return self._own_state(given) if given else self._zeros()

    def _entering(self, d_last: ir.Value | None) -> tuple[ir.Value, ir.Value | None]:
        """Returns a last state's gradient as the start of the Scan, or else as a term of each step.

        The term is for sequences of different lengths, each of which gets it at its own last step.
        """
        if d_last is None or self._left is None:
            return self._own_state(d_last) if d_last else self._zeros(), None
        op = self._op
        return self._zeros(), op("Where", op("Equal", self._left, 1), self._own_state(d_last), 0.0)

    def _zeros(self) -> ir.Value:
        zero = ir.tensor(np.zeros(1, self._op.float_type.numpy()))
        return self._op("ConstantOfShape", self._state_shape, value=zero)

    def _own(self, value: ir.Value, axis: int = 0) -> ir.Value:
        """Drops the axis of the directions, and keeps this one's part."""
        op, index = self._op, self._index
        if len(self._layer.backwards) > 1:
            value = op("Slice", value, [index], [index + 1], [axis])
        return op.widen(op("Squeeze", value, [axis]))

    def _own_state(self, value: ir.Value) -> ir.Value:
        return self._own(value, int(self._layer.batch_first))

    def _own_steps(self, y: ir.Value) -> ir.Value:
        part = self._own(y, 1 + self._layer.batch_first)
        return self._ordered(self._op.transpose(part, _time_first(self._layer)))

    def _ordered(self, steps: ir.Value) -> ir.Value:
        """Reverses each sequence within its length, if this direction does. That undoes itself."""
        if not self._layer.backwards[self._index]:
            return steps
        if self._lengths is None:
            return self._op("Slice", steps, [-1], [np.iinfo(np.int64).min], [0], [-1])
        return self._op("ReverseSequence", steps, self._lengths, batch_axis=1, time_axis=0)

    def _within(self, steps: ir.Value) -> ir.Value:
        """Puts zeros after the end of each sequence."""
        op = self._op
        return (
            steps if self._left is None else op("Where", op("Greater", self._left, 0), steps, 0.0)
        )

    def _before(self, first: ir.Value, steps: ir.Value) -> ir.Value:
        """Turns the state after each step into that before it."""
        op = self._op
        return op("Slice", op.concat(op("Unsqueeze", first, [0]), steps), [0], [-1], [0])

    def _linear(self, steps: ir.Value, weights: ir.Value, bias: ir.Value | None) -> ir.Value:
        product = self._op("MatMul", steps, self._op.transpose(weights, (1, 0)))
        return product + bias if bias else product

    def _outer(self, d_sums: ir.Value, steps: ir.Value) -> ir.Value:
        """Returns the gradient of the weights that made sums of these steps."""
        op = self._op
        return op("Gemm", op("Flatten", d_sums, axis=2), op("Flatten", steps, axis=2), transA=1)

    def _total(self, steps: ir.Value) -> ir.Value:
        return self._op.sum(steps, [0, 1], keepdims=0)

    def _pieces(self, value: ir.Value, count: int) -> list[ir.Value]:
        return self._op.several(count, "Split", value, axis=-1, num_outputs=count)

    def _join(self, *gates: Operand) -> ir.Value:
        return self._op("Concat", *gates, axis=-1)
