"""Runs a model in float64: once exactly, and then with the errors that rounding may make."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.reference.evaluate import Evaluator, NoReference, Scope, is_float_array
from ortgrad.graphs.runtime.footprint import last_uses
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import DEVIATIONS, NARROW_TYPES, Array, widen
from ortgrad.opset.core.table import operator_of
from ortgrad.opset.standard.bounds import Bound, Evaluation, Outcome
from ortgrad.tools.validate.replay.bounds import bound_for
from ortgrad.tools.validate.replay.containers import packed
from ortgrad.tools.validate.replay.decisions import outcomes
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.replay.taint import reached_by_nan
from ortgrad.tools.validate.whole_run import dataflow
from ortgrad.tools.validate.whole_run.noise import Noise, counts, deviations

_FLOAT32 = np.dtype(np.float32)
# With random errors, a Loop that runs until it converges may never end. It gets this many times the
# steps of the exact run.
_MOST_STEPS = 4


class _Float64Run(Evaluator):
    """Evaluates a model in float64, and goes on past a node that has no reference.

    A tensor is held only until its last use.
    """

    def __init__(
        self, model: ir.Model, trace: Mapping[str, Array], settings: set[ir.Value]
    ) -> None:
        super().__init__(model.opset_imports, trace)
        self.model, self.trace, self.settings = model, trace, settings
        # For each value that was not computed, this holds the reason. If the trace has the value,
        # later nodes read it from there.
        self.missing: dict[ir.Value, str] = {}
        self.visits: collections.Counter[ir.Node] = collections.Counter()

    def outputs(self) -> dict[str, Array]:
        """Runs the model, and returns the outputs that could be computed."""
        graph = self.model.graph
        weights = graph.initializers.values()
        scope: Scope = {v: tensor_array(w) for v in weights if (w := v.const_value) is not None}
        scope.update(self.recorded(graph.inputs))
        dying = last_uses(graph)
        for node in graph:
            with np.errstate(all="ignore"):
                scope.update(self._results(node, scope))
            for value in dying[node]:
                if not value.is_graph_output():
                    scope.pop(value, None)
        return {v.name or "": packed(scope[v]) for v in graph.outputs if v not in self.missing}

    def recorded(self, values: Iterable[ir.Value]) -> dict[ir.Value, Array]:
        return {value: self.trace[value.name or ""] for value in values if value.name in self.trace}

    def _results(self, node: ir.Node, scope: Scope) -> dict[ir.Value, Array]:
        try:
            for value in reads(node):
                if value in self.missing and value not in scope:
                    raise NoReference(self.missing[value])
            inputs = [None if value is None else scope[value] for value in node.inputs]
            return dict(zip(node.outputs, self._run_in_scope(node, inputs, scope), strict=False))
        # IndexError and ValueError are caught too, because a recorded tensor may have any shape.
        except (NoReference, InputError, IndexError, ValueError) as reason:
            self.missing.update(dict.fromkeys(node.outputs, str(reason)))
            return self.recorded(node.outputs)

    def _widened(self, node: ir.Node, inputs: Sequence[Array | None]) -> list[Array | None]:
        return [
            widen(array) if is_float_array(array) and value not in self.settings else array
            for value, array in zip(node.inputs, inputs, strict=True)
        ]


class ExactRun(_Float64Run):
    """Runs the model without rounding. A NaN spreads as far as any runtime may spread it.

    `trace` holds the inputs. It may also hold Dropout's masks, and the outputs of nodes that have
    no reference.
    """

    def __init__(self, model: ir.Model, trace: Mapping[str, Array]) -> None:
        super().__init__(model, trace, dataflow.settings(model.graph))
        self.divisors: dict[ir.Node, Array] = {}
        self.unbounded: set[ir.Node] = set()  # The nodes that ran, and have no error bound.
        self._plain = Evaluator(model.opset_imports, trace)

    def run_node(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        self.visits[node] += 1
        inputs = self._widened(node, inputs)
        bound = bound_for(node, self.opset)
        if bound is not None and bound.decide and node.graph is self.model.graph:
            results = self._with_ties_as_observed(node, bound, inputs)
        else:
            results = list(super().run_node(node, inputs))
        for index, reached in enumerate(reached_by_nan(self._plain, node, inputs) or ()):
            if is_float_array(result := results[index]):
                results[index] = np.where(reached & np.isfinite(result), np.nan, result)
        if (divisor := dataflow.divisor(node)) and node.graph is self.model.graph:
            array = inputs[node.inputs.index(divisor)]
            if isinstance(array, np.ndarray):
                self.divisors[node] = array.astype(_FLOAT32)
        if bound is None and any(map(is_float_array, results)):
            self.unbounded.add(node)
        return results

    def _with_ties_as_observed(
        self, node: ir.Node, bound: Bound, inputs: list[Array | None]
    ) -> list[Array]:
        """Settles the ties of this run as the trace has them, since either way is right.

        Raises NoReference if the trace lacks a choice that could be anything, such as an order.
        """
        observed = {v.index() or 0: array for v, array in self.recorded(node.outputs).items()}
        evaluation = Evaluation.of(
            node, self.opset, inputs, lambda arrays: self._plain.run_node(node, list(arrays))
        )
        return [each.value for each in outcomes(node, bound, evaluation, {}, observed)]


class RoundedRun(_Float64Run):
    """Runs the model with a random error in each node, as large as a correct kernel may make.

    An element that rounding could turn into anything becomes NaN.
    """

    def __init__(self, exact: ExactRun, rounding: Rounding, seed: int) -> None:
        super().__init__(exact.model, exact.trace, exact.settings)
        self._divisors, self._rounding, self._noise = exact.divisors, rounding, Noise(seed)
        self._exact_visits = exact.visits
        self._decisive = dataflow.decisive(exact.model.graph)

    def run_node(self, node: ir.Node, inputs: list[Array | None]) -> Sequence[Array]:
        self.visits[node] += 1
        if self.visits[node] > _MOST_STEPS * (self._exact_visits[node] + 1):
            raise NoReference("the length of a Loop depends on rounding")
        run = functools.partial(self._run_exactly, node)
        inputs = self._widened(node, inputs)
        if node.outputs and self.settings.issuperset(node.outputs):
            return run(inputs)
        inputs = [self._as_read(node, index, array) for index, array in enumerate(inputs)]
        evaluation = Evaluation.of(node, self.opset, inputs, run)
        bound = bound_for(node, self.opset)
        if bound is not None and bound.decide:
            results, found = self._with_ties_at_random(node, bound, evaluation)
        elif any(map(is_float_array, evaluation.outputs)):
            results, found = list(evaluation.outputs), self._deviations(node, bound, evaluation)
        else:
            return evaluation.outputs
        for index, deviation in enumerate(found[: len(node.outputs)]):
            if is_float_array(results[index]) and node.outputs[index].name:
                result = widen(results[index])
                if deviation is not None:
                    result = self._noise.added(result, deviation)
                results[index] = self._noise.rounded(result, self._type(node.outputs[index]))
        if (near := self._near_a_pole(node, evaluation)) is not None:
            results[0] = np.where(near, np.nan, results[0])
        return results

    def _run_exactly(self, node: ir.Node, inputs: Sequence[Array | None]) -> Sequence[Array]:
        return super().run_node(node, list(inputs))

    def _type(self, value: ir.Value | None) -> np.dtype[Any]:
        """Returns the narrowest type that the runtime may hold the value in."""
        if self._rounding.follows_types and value is not None and value.dtype in NARROW_TYPES:
            return value.dtype.numpy()
        return self._rounding.narrow or _FLOAT32

    def _as_read(self, node: ir.Node, index: int, array: Array | None) -> Array | None:
        """Returns an input as the node reads it, which may be rounded to a narrower type."""
        value, operator = node.inputs[index], operator_of(node)
        if value is None or value in self.settings or not is_float_array(array):
            return array
        if operator is None or operator.inputs[index].name != "W":
            narrowed = value.producer() is None and self._rounding.narrow is not None
            return self._noise.rounded(array, self._type(value)) if narrowed else array
        # A filter is rounded to the type of the data. In float32 that is left out, because it is
        # only one of the many roundings in the sum.
        if (dtype := self._type(node.inputs[0])) == _FLOAT32:
            return array
        own, recorded = self._rounding.own, self._rounding.rewrites
        anew = recorded.has_new_filter(node) if own else dataflow.may_fold_into_filter(node)
        return (self._noise.rounded_anew if anew else self._noise.rounded)(array, dtype)

    def _with_ties_at_random(
        self, node: ir.Node, bound: Bound, evaluation: Evaluation
    ) -> tuple[list[Array], list[Array | None]]:
        """Returns the outputs with the integers at a tie moved, and the floats' deviations."""
        try:
            found = outcomes(node, bound, evaluation, {})
        except NoReference:  # An index is in doubt, and this run's other errors have settled it.
            found = list(map(Outcome, evaluation.outputs))
        results = [
            each.value
            if each.error is None or is_float_array(each.value)
            else self._noise.stepped(each.value, each.error)
            for each in found
        ]
        return results, [None if each.error is None else each.error / DEVIATIONS for each in found]

    def _deviations(
        self, node: ir.Node, bound: Bound | None, evaluation: Evaluation
    ) -> list[Array | None]:
        # A count that something is decided by must be exact, whatever the algorithm.
        if node.outputs[0] in self._decisive and counts(node, evaluation):
            return [None] * len(evaluation.outputs)
        found = deviations(node, evaluation, bound)
        if node.outputs[0].dtype in NARROW_TYPES:
            parts = self._rounding.rewrites.partial_sum_error(node, evaluation)
            if parts is not None and found[0] is not None:
                found[0] = found[0] + parts / DEVIATIONS
        return found

    def _near_a_pole(self, node: ir.Node, evaluation: Evaluation) -> Array | None:
        """Marks where this run's errors have moved a divisor by over half its size.

        Another run's errors might make it zero, so the result there could be anything.
        """
        exact = self._divisors.get(node)
        if exact is None:
            return None
        moved = evaluation.input(node.inputs.index(dataflow.divisor(node)))
        if moved.shape != exact.shape:
            return None
        near: Array = np.abs(moved.astype(_FLOAT32) - exact) > np.abs(exact) / 2
        return near & (evaluation.input(1) < 0) if node.op_type == "Pow" else near
