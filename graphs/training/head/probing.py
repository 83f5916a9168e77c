"""Tells what a few nodes compute by evaluating them, so that their spelling does not matter."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.reference.evaluate import Evaluator, NoReference
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import is_single
from ortgrad.opset.core.table import has_trait, parameter_roles, record_of
from ortgrad.opset.core.traits import Trait

_MOST_NODES = 16
_FEWEST_SAMPLES = 8
_SMALL = 3
# The error allowed in a logit or a probability. It covers constants in bf16, an epsilon that
# guards a logarithm, and rounding to eight bits.
TOLERANCE = 2e-2
_PROBED = Trait.ELEMENTWISE | Trait.CASTS | Trait.REDUCES | Trait.MOVES_DATA


class Formula:
    """The nodes that compute `result` from `source` and from scalar constants alone."""

    def __init__(
        self, axes: Axes, source: ir.Value, result: ir.Value, nodes: list[ir.Node]
    ) -> None:
        self.source, self._result, self._axes = source, result, axes
        self._inner = {value for node in nodes for value in node.outputs}
        # Nodes that move data may hold sizes. Any others are tried on a small tensor.
        any_size = all(
            has_trait(node, Trait.ELEMENTWISE) or not has_trait(node, Trait.MOVES_DATA)
            for node in nodes
        )
        self._evaluator = Evaluator(axes.model.opset_imports, {})
        self._shape = tuple(
            (min(size, _SMALL) if any_size else size) if isinstance(size, int) else _SMALL
            for size in axes.shape(source)
        )

    def sample(self, least: float, most: float) -> tuple[Array, Array] | None:
        """Returns inputs that span this range and their results, with the trials on a last axis.

        It returns None if the nodes cannot be evaluated, or if a result is not finite.
        """
        size = max(math.prod(self._shape), 1)
        trials = -(-_FEWEST_SAMPLES // size)
        points = np.random.default_rng(0).permutation(np.linspace(least, most, trials * size))
        inputs = np.resize(points, (trials, *self._shape))
        try:
            with np.errstate(all="ignore"):
                results = [self._compute(self._result, {self.source: np.array(x)}) for x in inputs]
        except NoReference:
            return None
        outputs = np.stack(results, -1)
        usable = outputs.dtype.kind == "f" and outputs.size > 0 and np.isfinite(outputs).all()
        return (np.moveaxis(inputs, 0, -1), outputs) if usable else None

    def _compute(self, value: ir.Value, known: dict[ir.Value, Array]) -> Array:
        if value in known:
            return known[value]
        node = value.producer()
        if node is not None and any(node.inputs):
            # Sizes are computed too, because the trial's need not be the file's.
            if value in self._axes.data and value not in self._inner:
                raise NoReference(f"the size of {value.name!r} is needed")
            inputs = [None if each is None else self._compute(each, known) for each in node.inputs]
            known.update(zip(node.outputs, self._evaluator.run_node(node, inputs), strict=False))
            return known[value]
        if (constant := self._axes.analysis.constant(value)) is None:
            raise NoReference(f"{value.name!r} is not a short constant")
        return constant


def formulas(axes: Axes, order: Mapping[ir.Node, int], result: ir.Value) -> Iterator[Formula]:
    """Yields the result as a formula of each value that all its data pass, nearest first."""
    frontier, nodes = {result}, list[ir.Node]()
    for _ in range(_MOST_NODES):
        producers = [each for value in frontier if (each := value.producer())]
        node = max(producers, key=order.__getitem__, default=None)
        if node is None or not _can_probe(axes, node):
            return
        nodes.append(node)
        frontier = (frontier - set(node.outputs)) | set(axes.data_inputs(node))
        if len(frontier) == 1:
            yield Formula(axes, next(iter(frontier)), result, nodes)


def _can_probe(axes: Axes, node: ir.Node) -> bool:
    """Whether a node is cheap, and has no operand that may be a trained weight."""
    operands = [each for each in node.inputs[: record_of(node).data] if each is not None]
    scalar = all(each in axes.data or is_single(axes.analysis.shape(each)) for each in operands)
    cheap = has_trait(node, _PROBED) or record_of(node).loss is not None
    return cheap and scalar and not parameter_roles(node) and not has_trait(node, Trait.POOLS)


def slope(x: Array, y: Array) -> float | None:
    """Returns the factor by which y is a multiple of x, if it is one and is not zero."""
    if x.shape != y.shape or not np.isfinite(y).all() or not x.any():
        return None
    factor = float((x * y).sum() / (x * x).sum())
    error = np.abs(y - factor * x).max()
    if abs(factor) < TOLERANCE or error > TOLERANCE * np.abs(y).max() / np.abs(x).max():
        return None
    return 1.0 if abs(factor - 1) < 1e-3 else factor
