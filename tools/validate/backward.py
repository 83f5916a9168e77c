"""Implements `validate(backward=True)`.

It first validates a run of the gradient graph, and then checks the gradient's mathematics against
finite differences.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.api import (
    applied_rules,
    gradient_model,
    gradient_name,
    is_float_tensor,
)
from ortgrad.graphs.autodiff.backward import AppliedRule
from ortgrad.graphs.autodiff.rules import has_users_rule
from ortgrad.graphs.convert.api import convert_model
from ortgrad.graphs.files.models import copy_model
from ortgrad.graphs.ir.subgraphs import lift_initializers
from ortgrad.graphs.quantization.simulate import simulate
from ortgrad.graphs.quantization.view import trainable_names
from ortgrad.graphs.reference.evaluate import NoReference
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.array_files import UNNAMED, only_input
from ortgrad.tools.report import NodeResult, Report
from ortgrad.tools.validate.backends import foreign
from ortgrad.tools.validate.backends.recording import computed_values, record
from ortgrad.tools.validate.feeds import complete_feeds, required_inputs
from ortgrad.tools.validate.gradient_check.node_rules import RuleFault, UncheckedRule, check_rules
from ortgrad.tools.validate.gradient_check.verdicts import RuleVerdicts
from ortgrad.tools.validate.gradient_check.whole_model import check_whole
from ortgrad.tools.validate.replay.verdicts import Progress
from ortgrad.tools.validate.static_checks import check_standard_nodes

Feeds = Mapping[str, Array]
Shapes = Mapping[str, Sequence[int]]
# A function that validates one run of a model. It may modify the model.
Judge = Callable[[ir.Model, Feeds, Shapes, Progress | None], Report]


def validate_backward(
    model: ir.Model,
    feeds: Feeds,
    shapes: Shapes,
    judge: Judge,
    *,
    seed: int,
    trace: Feeds | None,
    progress: Progress | None,
) -> Report:
    """Validates the gradient with respect to the parameters, or the inputs if there are none."""
    lift_initializers(model)
    model = simulate(model)
    forward = _Forward(model, feeds, shapes, seed, trace)
    inputs = [value.name or "" for value in model.graph.inputs if is_float_tensor(value)]
    wrt = None if trainable_names(model) or not inputs else inputs
    prepared, rules = applied_rules(copy_model(model), wrt)
    counter = _ProgressCounter(progress, len(rules) + 1)
    verdicts = RuleVerdicts({node.name: node.op_type for node in model.graph})

    def check(chosen: Sequence[AppliedRule]) -> Iterator[RuleFault | UncheckedRule | None]:
        for result in check_rules(prepared, chosen, forward.feeds, lambda: forward.tensors, seed):
            yield result
            counter.advance()

    try:
        backward = gradient_model(copy_model(model), wrt, "file")
        report = judge(copy_model(backward), forward.given, forward.shapes, counter.judged)
    except InputError as error:
        # A gradient of the wrong shape makes a graph that fails later, at an innocent node.
        verdicts.add_rules(prepared, check([rule for rule in rules if has_users_rule(rule.node)]))
        if verdicts.first is None:
            raise
        return verdicts.merged_into(_not_run(model, error))

    verdicts.add_rules(prepared, check(rules))
    if verdicts.first is None:
        try:
            if (fault := check_whole(model, backward, forward.feeds, seed)) is not None:
                verdicts.add_whole(fault)
        except NoReference as reason:
            note = f"the assembled gradient was not checked against the whole model: {reason}"
            report = dataclasses.replace(report, notes=(*report.notes, note))
    counter.advance()
    return verdicts.merged_into(report)


class _Forward:
    """Prepares the inputs of the forward model, and records its tensors if they are needed.

    `feeds` has all the forward model's inputs. `given` and `shapes` are the feeds and shapes with
    which the gradient graph is validated.
    """

    def __init__(
        self, model: ir.Model, feeds: Feeds, shapes: Shapes, seed: int, trace: Feeds | None
    ) -> None:
        self._model = convert_model(copy_model(model)).model
        check_standard_nodes(self._model)
        graph = self._model.graph
        if list(feeds) == [UNNAMED]:
            feeds = {only_input(required_inputs(graph)): feeds[UNNAMED]}
        self.given, self.shapes = feeds, shapes
        self._trace = None if trace is None else foreign.checked_trace(graph, trace)
        if self._trace is not None:
            feeds = foreign.with_traced_inputs(graph, self._trace, feeds)
        seeds = {gradient_name(v.name): v.name or "" for v in graph.outputs if is_float_tensor(v)}
        self.feeds, _ = complete_feeds(
            graph,
            {name: array for name, array in feeds.items() if name not in seeds},
            {name: shape for name, shape in shapes.items() if name not in seeds},
            seed,
        )
        if trace is None:
            # An output's gradient must have the output's shape, which only a run can tell.
            runner = Runner(self._model, session_options("cpu"))
            outputs = runner.run(list(seeds.values()), self.feeds)
            self.shapes = {**dict(zip(seeds, map(np.shape, outputs), strict=False)), **shapes}

    @functools.cached_property
    def tensors(self) -> Feeds:
        """Returns the forward tensors by name: those of the trace, or else those of a new run."""
        if self._trace is not None:
            return self._trace
        watched = computed_values(self._model)
        return record(self._model, session_options("cpu"), self.feeds, watched)


class _ProgressCounter:
    """Reports the progress of the replay, and of `own` further checks after it, as one count."""

    def __init__(self, progress: Progress | None, own: int) -> None:
        self._progress, self._own = progress, own
        self._done = self._judged = 0

    def judged(self, done: int, total: int) -> None:
        self._done, self._judged = done, total
        if self._progress is not None:
            self._progress(done, total + self._own)

    def advance(self) -> None:
        self.judged(self._done + 1, self._judged)


def _not_run(model: ir.Model, error: InputError) -> Report:
    """Returns the report for a gradient graph that does not run, with every node unchecked."""
    reason = "the gradient graph does not run"
    nodes = (NodeResult(n.name or "", n.op_type, "unchecked", detail=reason) for n in model.graph)
    return Report(tuple(nodes), notes=(f"{reason}: {error}",), subject="the gradient rules")
