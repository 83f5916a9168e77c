"""The rounding errors that a correct kernel may make, in a form that can be drawn at random."""

import math
from typing import Any, TypeGuard

import numpy as np
import onnx_ir as ir

from ortgrad.opset.numerics import (
    DEVIATIONS,
    TF32_ROUNDOFF,
    UNIT_ROUNDOFF,
    Array,
    is_float,
    rounding_error,
    sum_roundoff,
)
from ortgrad.opset.standard.bounds import LIBRARY_ERROR, Bound, Evaluation
from ortgrad.opset.standard.matrices import product_roundoff
from ortgrad.opset.table import has_trait, operator_of
from ortgrad.opset.traits import Trait

# Errors are drawn this many times too large, so that a decision which real rounding can flip, such
# as a Relu's, flips in nearly every second run.
GAIN = 4
# The relative L2 error that math="fast" promises to stay within.
_FAST_MATH = 1e-5


class Noise:
    """The random errors of one run."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._stretch = 2 ** self._random.random()

    def added(self, value: Array, deviation: Array) -> Array:
        """Half of the variance is shared by all elements, since a kernel's errors can be biased."""
        draws = self._random.standard_normal(value.shape, np.float32)
        draws = draws + np.float32(self._random.standard_normal())
        scale = np.where(np.isfinite(deviation), deviation, 0) * (GAIN / math.sqrt(2))
        return np.asarray(value + scale * draws)

    def rounded(self, value: Array, dtype: np.dtype[Any]) -> Array:
        """Rounds what `dtype` cannot hold exactly."""
        exact = value.astype(dtype) == value
        return value if exact.all() else np.where(exact, value, self.rounded_anew(value, dtype))

    def rounded_anew(self, value: Array, dtype: np.dtype[Any]) -> Array:
        """Rounds to a copy of the type's grid that is stretched by a random factor.

        As with real rounding, equal values stay equal, close ones tie, zero stays zero, and a
        second rounding changes nothing. Yet each run's errors are its own.
        """
        stretched = value * self._stretch
        spacing = 2 * GAIN * rounding_error(np.abs(stretched), dtype)
        return np.asarray(np.rint(stretched / spacing) * spacing / self._stretch)


def deviations(node: ir.Node, step: Evaluation, rule: Bound | None) -> list[Array | None]:
    """The standard deviation of the float32 arithmetic behind each output, or None if exact."""
    if rule is None:
        return [_of_any_operator(step, output) for output in step.outputs]
    if rule.arithmetic is None or has_trait(node, Trait.CORRECTLY_ROUNDED):
        return [None] * len(step.outputs)
    if has_trait(node, Trait.CONTRACTS):
        return _of_products(node, step)
    return [bound / DEVIATIONS for bound in rule.arithmetic(step)]


def counts(node: ir.Node, step: Evaluation) -> bool:
    """Whether the node adds up integers, which float32 does exactly in any order."""
    if not has_trait(node, Trait.CONTRACTS | Trait.SUMS):
        return False
    floats = {index: array for index, array in enumerate(step.inputs) if is_float_array(array)}
    if not all(np.array_equal(each, np.rint(each)) for each in (*floats.values(), *step.outputs)):
        return False
    sizes = step.run_with({index: np.abs(array) for index, array in floats.items()})
    return all((np.abs(each) <= 1 / UNIT_ROUNDOFF).all() for each in sizes)


def is_float_array(array: object) -> TypeGuard[Array]:
    return isinstance(array, np.ndarray) and is_float(array.dtype)


def _of_products(node: ir.Node, step: Evaluation) -> list[Array | None]:
    """Each addition rounds a partial sum, which is about the result plus the norm of the terms.

    A node's bound takes the sum of the terms' sizes instead. That is √n times more, and over many
    layers it would hide an error of one percent.
    """
    squares = {i: np.square(array) for i, array in enumerate(step.inputs) if is_float_array(array)}
    if not has_trait(node, Trait.WINDOWED):
        relative = product_roundoff(step) / DEVIATIONS
    else:
        relative = np.asarray(sum_roundoff(_convolution_terms(node, step)) / DEVIATIONS)
    mode = step.attributes.get("math", "fast") if operator_of(node) else "strict"
    algorithm = {"strict": 0, "fast": _FAST_MATH, "tf32": TF32_ROUNDOFF}[mode]
    weight = max(abs(step.attributes.get(name, 1)) for name in ("alpha", "beta"))
    norms = (np.sqrt(weight * np.abs(each)) for each in step.run_with(squares))
    return [
        np.maximum(relative, UNIT_ROUNDOFF) * (np.abs(output) + norm) + algorithm * norm
        for output, norm in zip(step.outputs, norms, strict=True)
    ]


def _convolution_terms(node: ir.Node, step: Evaluation) -> int:
    """At most this many products make one result. Its channel shares them with no other."""
    if node.op_type == "ConvWgrad":
        return step.input(0).size // max(len(step.outputs[0]), 1)
    channels = step.outputs[0].shape[-1 if step.attributes.get("channels_last") else 1]
    return step.input(1).size // max(channels, 1)


def _of_any_operator(step: Evaluation, output: Array) -> Array | None:
    """For an operator without a bound: a library function, and a sum as long as its input."""
    if not is_float_array(output):
        return None
    inputs = [array for array in step.inputs if is_float_array(array)]
    terms = max((array.size for array in inputs), default=0)
    size = np.abs(output) + sum(map(_root_mean_square, [output, *inputs[:1]]))
    return np.asarray((LIBRARY_ERROR + sum_roundoff(terms)) / DEVIATIONS * size)


def _root_mean_square(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))
