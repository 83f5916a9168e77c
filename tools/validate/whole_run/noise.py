"""Models the rounding errors that a correct kernel may make, and draws them at random."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import is_float_array
from ortgrad.opset.core.numerics import (
    DEVIATIONS,
    TF32_ROUNDOFF,
    UNIT_ROUNDOFF,
    Array,
    rounding_error,
    sum_roundoff,
)
from ortgrad.opset.core.table import has_trait, operator_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.bounds import LIBRARY_ERROR, Bound, Evaluation, moved
from ortgrad.opset.standard.records.matrices import product_roundoff

# Errors are drawn this many times too large, so that a decision which real rounding can flip, such
# as a Relu's, flips in nearly every second run.
GAIN = 4
# The relative L2 error that math="fast" promises to stay within.
_FAST_MATH = 1e-5


class Noise:
    """Draws the random errors of one run."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._stretch = 2 ** self._random.random()

    def added(self, value: Array, deviation: Array) -> Array:
        """Adds Gaussian errors of the given standard deviation, times GAIN.

        Half of the variance is shared by all elements, since a kernel's errors can be biased.
        """
        draws = self._random.standard_normal(value.shape, np.float32)
        draws = draws + np.float32(self._random.standard_normal())
        scale = np.where(np.isfinite(deviation), deviation, 0) * (GAIN / math.sqrt(2))
        return np.asarray(value + scale * draws)

    def stepped(self, value: Array, error: Array) -> Array:
        """Moves each quantised element up or down by its error, or leaves it."""
        steps = self._random.integers(-1, 2, value.shape) * np.where(np.isfinite(error), error, 0)
        return moved(value, steps).astype(value.dtype)

    def rounded(self, value: Array, dtype: np.dtype[Any]) -> Array:
        """Rounds, at random, only the elements that `dtype` cannot hold exactly."""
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


def deviations(node: ir.Node, evaluation: Evaluation, bound: Bound | None) -> list[Array | None]:
    """Returns the standard deviation of each output's error in float32, or None if it is exact."""
    if bound is None:
        return [_of_any_operator(evaluation, output) for output in evaluation.outputs]
    if bound.arithmetic is None or has_trait(node, Trait.CORRECTLY_ROUNDED):
        return [None] * len(evaluation.outputs)
    if has_trait(node, Trait.CONTRACTS):
        return _of_products(node, evaluation)
    return [error / DEVIATIONS for error in bound.arithmetic(evaluation)]


def counts(node: ir.Node, evaluation: Evaluation) -> bool:
    """Returns whether the node only adds up integers, which float32 does exactly in any order."""
    if not has_trait(node, Trait.CONTRACTS | Trait.SUMS):
        return False
    floats = {
        index: array for index, array in enumerate(evaluation.inputs) if is_float_array(array)
    }
    if not all(
        np.array_equal(each, np.rint(each)) for each in (*floats.values(), *evaluation.outputs)
    ):
        return False
    sizes = evaluation.run_with({index: np.abs(array) for index, array in floats.items()})
    return all((np.abs(each) <= 1 / UNIT_ROUNDOFF).all() for each in sizes)


def _of_products(node: ir.Node, evaluation: Evaluation) -> list[Array | None]:
    """Returns the deviations of a convolution or a matrix product.

    Each addition rounds a partial sum, which is about the result plus the norm of the terms. A
    node's bound takes the sum of the terms' sizes instead. That is √n times more, and over many
    layers it would hide an error of one percent.
    """
    squares = {
        i: np.square(array) for i, array in enumerate(evaluation.inputs) if is_float_array(array)
    }
    if not has_trait(node, Trait.WINDOWED):
        relative = product_roundoff(evaluation) / DEVIATIONS
    else:
        relative = np.asarray(sum_roundoff(_convolution_terms(node, evaluation)) / DEVIATIONS)
    mode = evaluation.attributes.get("math", "fast") if operator_of(node) else "strict"
    algorithm = {"strict": 0, "fast": _FAST_MATH, "tf32": TF32_ROUNDOFF}[mode]
    weight = max(abs(evaluation.attributes.get(name, 1)) for name in ("alpha", "beta"))
    norms = (np.sqrt(weight * np.abs(each)) for each in evaluation.run_with(squares))
    return [
        np.maximum(relative, UNIT_ROUNDOFF) * (np.abs(output) + norm) + algorithm * norm
        for output, norm in zip(evaluation.outputs, norms, strict=True)
    ]


def _convolution_terms(node: ir.Node, evaluation: Evaluation) -> int:
    """Returns an upper limit on the number of products in one result.

    It divides an operand's size by the result's channels, each of which has its own part of it.
    """
    if node.op_type == "ConvWgrad":
        return evaluation.input(0).size // max(len(evaluation.outputs[0]), 1)
    channels = evaluation.outputs[0].shape[-1 if evaluation.attributes.get("channels_last") else 1]
    return evaluation.input(1).size // max(channels, 1)


def _of_any_operator(evaluation: Evaluation, output: Array) -> Array | None:
    """Returns the deviation for an operator that has no bound.

    It assumes one call of a library function, and a sum as long as the largest input.
    """
    if not is_float_array(output):
        return None
    inputs = [array for array in evaluation.inputs if is_float_array(array)]
    terms = max((array.size for array in inputs), default=0)
    size = np.abs(output) + sum(map(_root_mean_square, [output, *inputs[:1]]))
    return np.asarray((LIBRARY_ERROR + sum_roundoff(terms)) / DEVIATIONS * size)


def _root_mean_square(array: Array) -> float:
    finite = array[np.isfinite(array)]
    return float(np.linalg.norm(finite)) / math.sqrt(max(finite.size, 1))
