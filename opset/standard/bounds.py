"""Error bounds: how far an operator's float32 arithmetic strays, and how input errors spread.

docs/numerics.md gives the derivations. The final rounding to the output's type is not included.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import DEVIATIONS, FLUSHED, UNIT_ROUNDOFF, Array, is_float, widen
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.standard.call import Arguments, Call, Node, defaults

# No standard fixes the accuracy of exp, tanh or erf. Vector libraries stay well within 16 ulp.
LIBRARY_ERROR = 32 * UNIT_ROUNDOFF

# Maps the index of an input to its error. An input that is not listed is exact.
Errors = Mapping[int, Array]
# Maps the index of an output to what the runtime gave. It lacks those that were not recorded.
Observed = Mapping[int, Array]
Run = Callable[[Sequence[Array | None]], Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Evaluation(Arguments[Array]):
    """One node on known values. `run` evaluates its reference on other inputs."""

    outputs: Sequence[Array]
    run: Run
    node: Node

    @classmethod
    def of(cls, source: ir.Node, opset: int, inputs: Sequence[Array | None], run: Run) -> Self:
        node = Node.of(source, opset)
        return cls(node.attributes, inputs, run(inputs), run, node)

    def __getitem__(self, name: str) -> Any:
        """Returns an attribute of a standard node, or ONNX's default for it."""
        return self.node[name]

    @property
    def call(self) -> Call:
        """Returns a standard node as its reference gets it, with defaults and in float64."""
        source, opset = self.node.source, self.node.opset
        attributes = {**defaults(source.op_type, opset, source.domain), **self.attributes}
        wide = [a if a is None or not is_float(a.dtype) else widen(a) for a in self.inputs]
        return Call(attributes, wide, opset, len(self.outputs))

    def run_with(self, changed: Mapping[int, Array | None]) -> Sequence[Array]:
        return self.run([changed.get(index, array) for index, array in enumerate(self.inputs)])


def add(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]


def without(errors: Errors, *indices: int) -> Errors:
    return {index: error for index, error in errors.items() if index not in indices}


def by_corners(node: Evaluation, errors: Errors) -> list[Array]:
    """Spreads errors by moving all of each input up by its error, and then down.

    Those are the worst cases of elementwise operators, moves, pools and sums of positive weights.
    """
    total = [np.zeros(()) for _ in node.outputs]
    for index, error in errors.items():
        up, down = (node.run_with({index: moved(node.input(index), by)}) for by in (error, -error))
        moves = zip(up, down, node.outputs, strict=True)
        total = add(total, [np.maximum(_gap(a, y), _gap(b, y)) for a, b, y in moves])
    return total


def moved(array: Array, by: Array) -> Array:
    """Adds an error to an array. Integers and booleans keep their type, and stay in its range."""
    if array.dtype == bool:
        return np.asarray(array + by > 0)
    if array.dtype.kind not in "iu":
        return np.asarray(widen(array) + by)
    limits = np.iinfo(array.dtype)
    clipped = np.clip(array + np.trunc(by), limits.min, np.nextafter(limits.max + 1.0, 0))
    return np.where(by == 0, array, clipped.astype(array.dtype))


def by_products(node: Evaluation, errors: Errors) -> list[Array]:
    """Spreads errors through sums of products of the first two inputs, where they partly cancel."""
    no_bias: dict[int, Array | None] = {
        index: None for index, array in enumerate(node.inputs) if index > 1 and _is_bias(array)
    }
    worst = squares = np.zeros(())
    for index in errors.keys() & {0, 1}:
        other = np.abs(node.input(1 - index)) + errors.get(1 - index, 0)
        error = np.broadcast_to(errors[index], node.input(index).shape)
        worst = worst + np.abs(node.run_with(no_bias | {index: error, 1 - index: other})[0])
        squared = node.run_with(no_bias | {index: error**2, 1 - index: other**2})[0]
        squares = squares + np.abs(squared * node.attributes.get("alpha", 1))
    first = np.minimum(worst, DEVIATIONS * np.sqrt(squares))
    # Whatever else there is, a bias or its gradient, is a plain sum.
    plain = without(errors, 1) if len(node.outputs) > 1 else {}
    rest = by_corners(node, plain)[1:]
    return add([first, *rest], by_corners(node, without(errors, 0, 1)))


def _is_bias(array: Array | None) -> bool:
    return array is not None and array.dtype.kind != "i"


def _gap(result: Array, value: Array) -> Array:
    """Returns how far a result moved. Outside the function's domain, that is taken as infinite."""
    gap = np.abs(np.asarray(result, np.float64) - value)
    return np.where(result == value, 0, np.where(np.isnan(gap), np.inf, gap))


def of_data(node: Evaluation, errors: Errors) -> list[Array]:
    """Spreads only the first input's error. The others are settings, used as they are."""
    return by_corners(node, {0: errors[0]} if 0 in errors else {})


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Holds what one output should be, and how far each element may lie from that."""

    value: Array
    error: Array | None = None


@dataclasses.dataclass(frozen=True)
class Bound:
    """Bounds the error that an operator makes itself, and how those of its inputs spread.

    Without `arithmetic` the operator is exact. Without `spread` its inputs must be.
    """

    arithmetic: Callable[[Evaluation], Sequence[Array]] | None = None
    spread: Callable[[Evaluation, Errors], Sequence[Array]] | None = by_corners
    # Chooses a bound by a node's attributes or types, in place of the other fields. Where it
    # returns None, the node is bounded through its decomposition.
    by_node: "Callable[[Node], Bound | None] | None" = None
    # For an operator whose results jump, as indices and rounded integers do, this takes the place
    # of `arithmetic` and `spread`. It returns every output, with each tie settled as the runtime
    # was observed to settle it. A tie that was not observed becomes an error of that output, or
    # raises Declined if no error describes it, as for an index. `ties.py` has the common cases.
    decide: Callable[[Evaluation, Errors, Observed], Sequence[Outcome]] | None = None


EXACT = Bound()


def rounds(times: int) -> Bound:
    """Returns the bound of an elementwise operator that rounds its result so many times."""
    return Bound(lambda node: [times * UNIT_ROUNDOFF * np.abs(node.outputs[0])])


def library(size: Callable[[Array, Array], Array | float] = lambda x, y: 1) -> Bound:
    """Returns the bound of a function from a vector library.

    `size` takes x and y, and gives the largest quantity that the function is computed from.
    """
    return Bound(
        lambda node: [LIBRARY_ERROR * (np.abs(node.outputs[0]) + size(node.x, node.outputs[0]))]
    )


def underflow_of_exp(y: Array) -> Array:
    """Returns what an exponential may lose, as it can become zero below twice the least normal.

    Vector libraries scale a factor under √2 by 2ⁿ⁻¹ and then by 2, so that 2ⁿ cannot overflow.
    """
    return np.where(y < 2 * FLUSHED, y, 0)


EXP = Bound(lambda node: [LIBRARY_ERROR * y + underflow_of_exp(y) for y in node.outputs])


def sizes(node: Evaluation) -> Array:
    """Sums the sizes of each result's terms, by applying a linear operator to the inputs' sizes."""
    floats = {
        index: np.abs(array)
        for index, array in enumerate(node.inputs)
        if array is not None and is_float(array.dtype)
    }
    return np.abs(node.run_with(floats)[0])


def sums(terms: Callable[[Evaluation], int], *, mean: bool = False) -> Bound:
    """Returns the bound of a sum or a mean of so many terms.

    Two more roundings allow for a division, or for a product with a reciprocal.
    """

    def error(node: Evaluation) -> list[Array]:
        count = terms(node)

        def total(values: Array) -> Array:
            return node.run_with({0: widen(values)})[0] * (count if mean else 1)

        return [roundoff_of_sums(node.input(0), count + 2, total) * sizes(node)]

    return Bound(error)


def by_factors(node: Evaluation, errors: Errors, factors: Sequence[int]) -> list[Array]:
    """Spreads errors through products of the elements of these inputs, by enlarging them all."""
    larger = {index: np.abs(widen(node.input(index))) + errors.get(index, 0) for index in factors}
    return [_gap(node.run_with(larger)[0], np.abs(widen(node.outputs[0])))]


def products(count: Callable[[Evaluation], int], factors: Sequence[int]) -> Bound:
    """Returns the bound of products of at most so many elements of the inputs in `factors`.

    Each multiplication rounds once. What an underflow loses is multiplied by the later factors.
    """

    def error(node: Evaluation) -> list[Array]:
        sizes = {index: np.abs(widen(node.input(index))) for index in factors}
        # A zero makes its product exact, so it does not count as an underflow.
        small = {index: np.where((each > 0) & (each < 1), each, 1) for index, each in sizes.items()}
        large = {index: np.where(each > 0, np.maximum(each, 1), 0) for index, each in sizes.items()}
        lost = np.where(node.run_with(small)[0] < FLUSHED, FLUSHED * node.run_with(large)[0], 0)
        return [count(node) * UNIT_ROUNDOFF * np.abs(node.outputs[0]) + lost]

    return Bound(error, lambda node, errors: by_factors(node, errors, factors))
