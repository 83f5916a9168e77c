"""Checks the gradient rule of each node by itself, on the inputs that the node really has.

The gradients that arrive at a node are replaced by random ones. So a wrong rule shows at its own
node and no other, and also where the true gradient happens to be zero.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.backward import AppliedRule
from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.reference.evaluate import NoReference, widened
from ortgrad.opset.core.numerics import UNIT_ROUNDOFF, Array, is_float
from ortgrad.tools.validate.gradient_check.differences import (
    EPSILON,
    Probe,
    Pullback,
    beside,
    probe,
    require_room,
)
from ortgrad.tools.validate.gradient_check.unrounded import (
    Tensors,
    UnroundedEvaluator,
    ancestors,
    by_value,
    flat,
    settings,
    sweep,
    unflat,
)

# Up to this many inputs, which is what batch norm has, are probed one by one. A Concat or Sum of
# more is probed in all of them at once, or the time would grow with the square of their number.
_MOST_SEPARATE_INPUTS = 5


@dataclasses.dataclass(frozen=True, eq=False)
class RuleFault:
    """Records a wrong gradient for `value`: either `probe` failed, or the `shape` is wrong."""

    rule: AppliedRule
    tensors: Tensors  # The node's inputs and outputs.
    value: ir.Value
    probe: Probe | None = None
    shape: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class UncheckedRule:
    rule: AppliedRule
    reason: str


def check_rules(
    model: ir.Model,
    rules: Sequence[AppliedRule],
    feeds: Mapping[str, Array],
    observed: Callable[[], Mapping[str, Array]],
    seed: int,
) -> Iterator[RuleFault | UncheckedRule | None]:
    """Yields a result for each rule, in the order of the graph. It is None for one that is right.

    `observed` gives the tensors of a real run by name. They stand in for the outputs of a node that
    has no reference, so that the nodes after it are still checked.
    """
    evaluator, by_node = UnroundedEvaluator(model, seed), {rule.node: rule for rule in rules}
    order = {node: index for index, node in enumerate(model.graph)}
    needed = ancestors(value for node in by_node for value in node.outputs)
    scope, random = by_value(model.graph.inputs, feeds), np.random.default_rng(seed)
    for node in sweep([n for n in model.graph if not needed.isdisjoint(n.outputs)], scope):
        with np.errstate(all="ignore"):
            try:
                evaluator.run_into(node, scope)
            except NoReference:
                scope.update(by_value(node.outputs, observed()))
            if (rule := by_node.get(node)) is None:
                continue
            try:
                result = _check_rule(evaluator, rule, scope, order, random)
            except NoReference as reason:
                result = UncheckedRule(rule, str(reason))
        yield result


def _check_rule(
    evaluator: UnroundedEvaluator,
    rule: AppliedRule,
    scope: Tensors,
    order: Mapping[ir.Node, int],
    random: np.random.Generator,
) -> RuleFault | UncheckedRule | None:
    node, tensors = rule.node, {}
    for value in (*reads(node), *(each for each in node.outputs if each.name)):
        if not isinstance(array := scope.get(value), np.ndarray):
            raise NoReference(f"{value.name!r} has no reference and was not recorded")
        tensors[value] = widened(array)
    size = sum(array.size for array in tensors.values())
    require_room(size)

    def function_of(*variables: ir.Value) -> _NodeFunction:
        return _NodeFunction(evaluator, rule, variables, tensors, order)

    data = [value for value in rule.parts if value not in settings(node)]
    if len(data) > _MOST_SEPARATE_INPUTS and _check_inputs(function_of(*data), random) is None:
        return None
    unchecked = None
    for value in data:
        try:
            if (fault := _check_inputs(function_of(value), random)) is not None:
                return fault
        except NoReference as reason:
            unchecked = UncheckedRule(rule, str(reason))
    return unchecked


def _check_inputs(function: "_NodeFunction", random: np.random.Generator) -> RuleFault | None:
    """Checks the gradient's shape and slope for the function's variables.

    A wrong slope is blamed on the first variable, so only a function of one variable locates it.
    """
    rule, tensors = function.rule, function.tensors
    for value, shape in function.part_shapes():
        if shape != tensors[value].shape:
            return RuleFault(rule, tensors, value, shape=shape)
    x = flat(function.variables.values())
    if not x.size or not any(tensors[y].size for y in rule.arriving):
        return None
    conclusive = False
    for number, (point, steps) in enumerate(_points(x, random)):
        result = probe(function, point, steps, random)
        if not math.isfinite(result.claimed) and not function.is_finite():
            continue  # A formula may turn an infinite operand into NaN where the limit is finite.
        if result.ratio > 1:
            return RuleFault(rule, tensors, next(iter(function.variables)), result)
        conclusive |= result.conclusive
        if conclusive and number:
            return None
    if not conclusive:
        raise NoReference("no output is finite and smooth enough for a finite difference")
    return None


def _points(x: Array, random: np.random.Generator) -> Iterator[tuple[Array, Array]]:
    """Yields the real input, a point beside it and a last resort, each with its elements' steps.

    Truncation and rounding balance where the step's cube is ε times the rounded number. At the
    real input a small element sets its own scale, as Log and Div need. Beside it the scale is at
    least one, as Exp and Sigmoid need, and what lay on a kink no longer does. The last point
    keeps only the signs, for an input that is too large or not finite.
    """
    sizes = np.where(np.isfinite(x) & (x != 0), np.abs(x), 1)
    steps = np.cbrt(EPSILON * np.maximum(sizes, 1))
    yield x, steps * np.minimum(sizes, 1)
    yield beside(x, steps, 1, random), steps
    yield np.copysign(random.exponential(size=x.size), x), np.full(x.size, np.cbrt(EPSILON))


class _NodeFunction:
    """Presents a node as a function of some of its inputs, with its rule's gradient."""

    def __init__(
        self,
        evaluator: UnroundedEvaluator,
        rule: AppliedRule,
        variables: Sequence[ir.Value],
        tensors: Tensors,
        order: Mapping[ir.Node, int],
    ) -> None:
        self.rule, self.tensors, self._evaluator = rule, tensors, evaluator
        self.variables = {value: tensors[value] for value in variables}
        self._parts = [part for value in variables for part in rule.parts[value]]
        values = ancestors(self._parts, lambda value: value not in tensors) - tensors.keys()
        nodes = sorted(filter(None, {value.producer() for value in values}), key=order.__getitem__)
        self._nodes = [node for node in nodes if node.op_type != "Constant"]
        self._constant_nodes = [node for node in nodes if node.op_type == "Constant"]
        self.operations = len(nodes)
        # The unit shrinks with the node's other inputs, because a slope is often proportional to
        # one of them, and so is its rounding error.
        others = (
            tensors[value] for value in rule.node.inputs if value and value not in self.variables
        )
        peaks = (np.abs(each).max(initial=0) for each in others if is_float(each.dtype))
        self.unit = min([1.0, *(float(peak) for peak in peaks if peak > 0)])

    def is_finite(self) -> bool:
        floats = (array for array in self.tensors.values() if is_float(array.dtype))
        return all(np.isfinite(array).all() for array in floats)

    def part_shapes(self) -> list[tuple[ir.Value, tuple[int, ...]]]:
        dy = np.ones(sum(self.tensors[y].size for y in self.rule.arriving))
        results = self._run_rule(self.tensors | self._constants(), dy)
        return [(v, np.shape(results[part])) for v in self.variables for part in self.rule.parts[v]]

    def value(self, x: Array) -> Array:
        return self.linearize(x)[0]

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        known = self._forward(x)
        y = flat(known[value] for value in self.rule.arriving)
        return y, lambda dy: self._gradient(known | self._constants(), dy)

    def constant_error(self, x: Array, dy: Array, direction: Array) -> float:
        constants = self._constants()
        known = self._forward(x) | constants
        gradient, total = self._gradient(known, dy), 0.0
        for value, array in constants.items():
            if is_float(array.dtype):
                moved = np.asarray(array * (1 + UNIT_ROUNDOFF))
                nudged = self._gradient(known | {value: moved}, dy)
                shift = float(np.nansum((nudged - gradient) * direction))
                total += abs(shift) if math.isfinite(shift) else 0
        return total

    def _constants(self) -> Tensors:
        outputs = [node.outputs[0] for node in self._constant_nodes]
        found = self._evaluator.run(self._constant_nodes, {}, outputs)
        return {value: widened(array) for value, array in found.items()}

    def _forward(self, x: Array) -> Tensors:
        known = self.tensors | unflat(x, self.variables)
        self._evaluator.run_into(self.rule.node, known)
        for y in self.rule.arriving:
            if known[y].shape != self.tensors[y].shape:
                raise NoReference("the shape of its output depends on the values of an input")
            if known[y].dtype != np.float64:
                raise NoReference("its reference does not compute in float64")
        return known

    def _run_rule(self, known: Tensors, dy: Array) -> Tensors:
        arriving = unflat(dy, {grad: known[y] for y, grad in self.rule.arriving.items()})
        return self._evaluator.run(self._nodes, known | arriving, self._parts)

    def _gradient(self, known: Tensors, dy: Array) -> Array:
        results = self._run_rule(known, dy)
        return flat(
            sum((results[part] for part in self.rule.parts[value]), np.zeros(array.shape))
            for value, array in self.variables.items()
        )
