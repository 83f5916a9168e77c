"""The functions that a recurrent layer may apply to its gates."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array
from ortgrad.opset.standard.bounds import LIBRARY_ERROR


class _Function(NamedTuple):
    """Each of the formulas also gets alpha and beta."""

    reference: Callable[[Array, float, float], Array]
    node: Callable[[Builder, ir.Value, float, float], ir.Value]
    slope: Callable[[Builder, ir.Value, ir.Value, float, float], ir.Value | float]  # Of x and y.
    defaults: tuple[float, ...] = ()  # Of alpha and beta, as far as it takes them.
    # For a function from a vector library, the size of what it is computed from, besides y.
    scale: Callable[[float], float] | None = None


def _step(op: Builder, x: ir.Value, at: float, below: ir.Value | float) -> ir.Value:
    return op("Where", op("Greater", x, at), 1.0, below)


def _between(op: Builder, x: ir.Value, low: float, high: float) -> ir.Value:
    return op("And", op("Greater", x, low), op("Less", x, high))


_FUNCTIONS = {
    "sigmoid": _Function(
        lambda x, a, b: 0.5 + 0.5 * np.tanh(x / 2),
        lambda op, x, a, b: op("Sigmoid", x),
        lambda op, x, y, a, b: y * (1.0 - y),
        scale=lambda a: 1,
    ),
    "tanh": _Function(
        lambda x, a, b: np.tanh(x),
        lambda op, x, a, b: op("Tanh", x),
        lambda op, x, y, a, b: 1.0 - y * y,
        scale=lambda a: 1,
    ),
    "relu": _Function(
        lambda x, a, b: np.maximum(x, 0),
        lambda op, x, a, b: op("Relu", x),
        lambda op, x, y, a, b: _step(op, x, 0.0, 0.0),
    ),
    "affine": _Function(
        lambda x, a, b: a * x + b,
        lambda op, x, a, b: x * a + b,
        lambda op, x, y, a, b: a,
        (1.0, 0.0),
    ),
    "leakyrelu": _Function(
        lambda x, a, b: np.where(x < 0, a * x, x),
        lambda op, x, a, b: op("LeakyRelu", x, alpha=a),
        lambda op, x, y, a, b: _step(op, x, 0.0, a),
        (float(np.float32(0.01)),),
    ),
    "thresholdedrelu": _Function(
        lambda x, a, b: np.where(x <= a, 0, x),
        lambda op, x, a, b: op("Where", op("Greater", x, a), x, 0.0),
        lambda op, x, y, a, b: _step(op, x, a, 0.0),
        (1.0,),
    ),
    "scaledtanh": _Function(
        lambda x, a, b: a * np.tanh(b * x),
        lambda op, x, a, b: op("Tanh", x * b) * a,
        lambda op, x, y, a, b: (1.0 - (unit := op("Tanh", x * b)) * unit) * (a * b),
        (1.0, 1.0),
        abs,
    ),
    "hardsigmoid": _Function(
        lambda x, a, b: np.clip(a * x + b, 0, 1),
        lambda op, x, a, b: op("HardSigmoid", x, alpha=a, beta=b),
        lambda op, x, y, a, b: op("Where", _between(op, y, 0.0, 1.0), a, 0.0),
        (float(np.float32(0.2)), 0.5),
    ),
    "elu": _Function(
        lambda x, a, b: np.where(x < 0, a * np.expm1(np.minimum(x, 0)), x),
        lambda op, x, a, b: op("Elu", x, alpha=a),
        lambda op, x, y, a, b: _step(op, x, 0.0, y + a),
        (1.0,),
        abs,
    ),
    "softsign": _Function(
        lambda x, a, b: x / (1 + np.abs(x)),
        lambda op, x, a, b: op("Softsign", x),
        lambda op, x, y, a, b: (share := 1.0 / (op("Abs", x) + 1.0)) * share,
    ),
    "softplus": _Function(
        lambda x, a, b: np.logaddexp(x, 0),
        lambda op, x, a, b: op("Softplus", x),
        lambda op, x, y, a, b: op("Sigmoid", x),
        scale=lambda a: 1,
    ),
}


@dataclasses.dataclass(frozen=True)
class Activation:
    """One function with its settings. Its input is first clipped to ±`clip`, if that is given."""

    name: str
    alpha: float
    beta: float
    clip: float | None
    uses_defaults: bool

    def __call__(self, x: Array) -> Array:
        clipped = x if self.clip is None else np.clip(x, -self.clip, self.clip)
        return _FUNCTIONS[self.name].reference(clipped, self.alpha, self.beta)

    def error(self, y: Array) -> Array:
        """Bounds the error of float32 arithmetic. Without a library, it rounds at most thrice."""
        if scale := _FUNCTIONS[self.name].scale:
            return np.asarray(LIBRARY_ERROR * (np.abs(y) + scale(self.alpha)))
        return np.asarray(3 * UNIT_ROUNDOFF * (np.abs(y) + abs(self.beta)))

    def node(self, op: Builder, x: ir.Value) -> ir.Value:
        return _FUNCTIONS[self.name].node(op, self._clipped(op, x), self.alpha, self.beta)

    def slope(self, op: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        """Returns the derivative at x, where the result is y."""
        slope = _FUNCTIONS[self.name].slope(op, self._clipped(op, x), y, self.alpha, self.beta)
        if self.clip is not None:
            return op("Where", _between(op, x, -self.clip, self.clip), slope, 0.0)
        return slope if isinstance(slope, ir.Value) else op.expand_like(slope, x)

    def _clipped(self, op: Builder, x: ir.Value) -> ir.Value:
        return x if self.clip is None else op("Clip", x, -self.clip, self.clip)


def parse_activations(names: Sequence[str], attributes: Mapping[str, Any]) -> list[Activation]:
    """Hands out the alphas and betas in order, to the functions that take them."""
    lists = [list(attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    found = []
    for name in map(str.lower, names):
        require(name in _FUNCTIONS, f"it has no activation {name!r}; there are {list(_FUNCTIONS)}")
        taken = list(zip(lists, _FUNCTIONS[name].defaults, strict=False))
        uses_defaults = not all(items for items, _ in taken)
        settings = [items.pop(0) if items else default for items, default in taken]
        alpha, beta = [*settings, 0.0, 0.0][:2]
        found.append(Activation(name, alpha, beta, attributes.get("clip"), uses_defaults))
    return found
