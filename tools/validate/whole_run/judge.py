"""Holds a run's outputs to a float64 run, within the spread of runs that round at random.

A bound that is carried through a deep network soon exceeds the values. Stochastic arithmetic
measures what rounding does to this model on these inputs instead. docs/numerics.md has the method.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import has_trait, subgraphs_of
from ortgrad.opset.core.traits import Trait
from ortgrad.tools.compare import is_numeric, relative_error
from ortgrad.tools.report import NodeResult, OutputResult
from ortgrad.tools.text import count
from ortgrad.tools.validate.feeds import complete_feeds
from ortgrad.tools.validate.replay.containers import packed
from ortgrad.tools.validate.replay.rounding import Rounding
from ortgrad.tools.validate.whole_run.allowance import Allowance
from ortgrad.tools.validate.whole_run.runs import ExactRun, RoundedRun

# An output fails only if none of so many runs explains it. A correct one usually needs one or two.
RUNS = 32
# Once a node has failed the verdict stands, and less confidence will do for the outputs.
RUNS_AFTER_A_FAILURE = 3


class WholeRun:
    """Runs a model in float64, and judges observed outputs against that run.

    `trace` holds the inputs, and any other tensors of the observed run. Remarks go into `notes`.
    """

    def __init__(
        self, model: ir.Model, trace: Mapping[str, Array], rounding: Rounding, notes: list[str]
    ) -> None:
        self._model, self._rounding, self._notes = model, rounding, notes
        self._exact = ExactRun(model, trace)
        self.expected = self._exact.outputs()
        # For each output that could not be computed, this holds the reason.
        self.missing = {
            value.name or "": reason
            for value in model.graph.outputs
            if (reason := self._exact.missing.get(value))
        }

    def judge(self, observed: Mapping[str, Array], runs: int = RUNS) -> dict[str, OutputResult]:
        """Returns a result for each numeric output that was both observed and computed."""
        allowances = {
            name: Allowance(name, expected)
            for name, expected in self.expected.items()
            if is_numeric(expected) and is_numeric(observed.get(name))
        }
        results: dict[str, OutputResult] = {}
        pending = list(allowances)
        for seed in range(runs):
            if not pending:
                break
            run = RoundedRun(self._exact, self._rounding, seed)
            rounded, reasons = run.outputs(), {v.name: why for v, why in run.missing.items()}
            for name in pending:
                if name in rounded and rounded[name].shape == self.expected[name].shape:
                    allowances[name].include(rounded[name])
                    results[name] = self._judged(allowances[name], name, observed[name])
                else:
                    results.pop(name, None)
                    self.missing[name] = reasons.get(name, "its shape depends on rounding")
            pending = [name for name in pending if name in results and not results[name].ok]
        return results

    @functools.cached_property
    def standard(self) -> dict[str, Array]:
        """Returns the outputs of ORT's own kernels, unfused, or none if they refuse the model."""
        options = session_options(None)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        graph = self._model.graph
        given = {v.name or "": array for v, array in self._exact.recorded(graph.inputs).items()}
        try:
            feeds, _ = complete_feeds(graph, given, {}, 0)
            results = Runner(lower_model(copy_model(self._model)), options).run_all(feeds)
            return {name: packed(contents) for name, contents in results.items()}
        except InputError as error:
            self._notes.append(f"the lowered model does not run: {error}")
            return {}

    def _judged(self, allowance: Allowance, name: str, got: Array) -> OutputResult:
        """Judges one output, and cross-checks a failure with ORT if the reference is unconfirmed.

        That is so after a node without a bound, since no verdict on it has confirmed its reference.
        """
        result = allowance.judge(got)
        if result.ok or name not in self._unconfirmed or not is_numeric(self.standard.get(name)):
            return result
        if self.standard[name].shape != self.expected[name].shape:
            return result
        if not allowance.judge(got, around=self.standard[name]).ok or np.isinf(result.error):
            return result
        detail = (
            "it agrees with ORT's kernels, which differ from the reference of an unchecked node"
        )
        return OutputResult(name, result.error, detail=detail)

    @functools.cached_property
    def _unconfirmed(self) -> set[str | None]:
        """Returns the names of the values that depend on a node without a bound."""
        return _names_after(self._model.graph, self._exact.unbounded.__contains__)


def _names_after(graph: ir.Graph, chosen: Callable[[ir.Node], bool]) -> set[str | None]:
    """Returns the names of the values that depend on a chosen node, which may be in a subgraph."""
    found: set[ir.Value] = set()
    for node in graph:
        inner = (each for body in subgraphs_of(node) for each in body.all_nodes())
        if any(map(chosen, (node, *inner))) or not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return {value.name for value in found}


def judge_outputs(
    model: ir.Model,
    names: Collection[str | None],
    trace: Mapping[str, Array],
    rounding: Rounding,
    nodes: Iterable[NodeResult],
    notes: list[str],
) -> tuple[OutputResult, ...]:
    """Judges the named outputs that `trace` holds. For our own run it also measures ORT's error."""
    observed = {name: packed(array) for name, array in trace.items() if name in names}
    if not observed:
        return ()
    run = WholeRun(model, trace, rounding, notes)
    node_failed = any(node.verdict == "fail" for node in nodes)
    results = run.judge(observed, RUNS_AFTER_A_FAILURE if node_failed else RUNS)
    if missing := [reason for name, reason in run.missing.items() if name in observed]:
        notes.append(f"{count(len(missing), 'output')} could not be compared: {missing[0]}")
    if rounding.own and results:
        # ORT's run draws random numbers of its own, so it has no error to speak of after those.
        drawn = _names_after(model.graph, _draws_anew)
        for name in (results.keys() - drawn) & run.standard.keys():
            error = relative_error(run.standard[name], run.expected[name])
            results[name] = dataclasses.replace(results[name], ort_error=error)
    return tuple(results.values())


def _draws_anew(node: ir.Node) -> bool:
    """Returns whether another session draws other numbers. Validation pins those of Dropout."""
    return has_trait(node, Trait.RANDOM) and node.op_type != "Dropout"
