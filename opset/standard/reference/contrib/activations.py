"""ORT's activations: its own operators, and those that it names in a layer's attributes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference import activations
from ortgrad.opset.standard.reference.normalization import softmax


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


# Each function, and the names of the parameters that follow X, in the order of `activation_params`.
FUNCTIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Celu": (lambda x, alpha: alpha * _elu(x / alpha, 1), ("alpha",)),
    "Clip": (np.clip, ("min", "max")),
    "Elu": (_elu, ("alpha",)),
    "HardSigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), ("alpha", "beta")),
    "HardSwish": (lambda x: x * np.clip(x / 6 + 0.5, 0, 1), ()),
    "LeakyRelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), ("alpha",)),
    "ParametricSoftplus": (lambda x, a, b: a * np.logaddexp(0, b * x), ("alpha", "beta")),
    "Relu": (lambda x: np.maximum(x, 0), ()),
    "ScaledTanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), ("alpha", "beta")),
    "Selu": (lambda x, alpha, gamma: gamma * _elu(x, alpha), ("alpha", "gamma")),
    "Sigmoid": (_sigmoid, ()),
    "Silu": (lambda x: x * _sigmoid(x), ()),
    "Softplus": (lambda x: np.logaddexp(0, x), ()),
    "Softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "Tanh": (np.tanh, ()),
    "ThresholdedRelu": (lambda x, alpha: np.where(x > alpha, x, 0), ("alpha",)),
}


def activation_of(attributes: Mapping[str, Any]) -> tuple[str, dict[str, float]] | None:
    """Returns a layer's activation and its parameters, or None if they cannot be told.

    A convolution lists the parameters, and a Gemm has an attribute for each.
    """
    name = attributes.get("activation", "")
    if name not in FUNCTIONS:
        return None
    wanted = FUNCTIONS[name][1]
    named = [attributes[key] for each in wanted if (key := f"activation_{each}") in attributes]
    values = attributes.get("activation_params") or named
    return (name, dict(zip(wanted, values, strict=False))) if len(values) >= len(wanted) else None


def activated(call: Call, y: Array) -> Array:
    if (activation := activation_of(call.attributes)) is None:
        raise InputError("its activation is unknown, or lacks a parameter")
    return FUNCTIONS[activation[0]][0](y, *activation[1].values())


def plus(x: Array, *terms: Array | None) -> Array:
    return sum((term for term in terms if term is not None), x)


def gelu_of(call: Call, x: Array, approximate: str) -> Array:
    alone = dataclasses.replace(call, attributes={"approximate": approximate}, inputs=[x])
    return activations.gelu(alone)[0]


def gelu(call: Call) -> list[Array]:
    return [gelu_of(call, plus(call.x, call.optional(1)), "none")]


def fast_gelu(call: Call) -> list[Array]:
    return [gelu_of(call, plus(call.x, call.optional(1)), "tanh")]


def quick_gelu(call: Call) -> list[Array]:
    return [call.x * _sigmoid(call.attributes["alpha"] * call.x)]


def split_gelu(call: Call) -> list[Array]:
    values, gates = np.split(call.x + call.input(1), 2, axis=-1)
    return [values * gelu_of(call, gates, "none")]


def bias_softmax(call: Call) -> list[Array]:
    scores = call.x + call.input(1)
    rows = scores.reshape(*scores.shape[: call.attributes["axis"]], -1)
    return [softmax(rows, -1).reshape(scores.shape)]


def bias_dropout(call: Call) -> list[Array]:
    require(not call.optional(4), "in training mode, it draws a mask that is not known")
    return [plus(call.x, call.input(1), call.optional(2)), np.ones(call.x.shape, bool)]
