"""Measures the statistics of a trainer's batch norms on the user's data."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.writer import successor
from ortgrad.graphs.training.norms.measuring import calibration_graph, statistics_graph
from ortgrad.graphs.training.norms.modes import FEWEST_EXAMPLES, without_spread
from ortgrad.graphs.training.norms.statistics import Measured, Pairs, pooled
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import BoundRunner, Placement
from ortgrad.graphs.training.run.feeds import count_examples
from ortgrad.graphs.training.run.state import TrainingState, View
from ortgrad.opset.core.numerics import Array

Feeds = Mapping[str, Any]
_Builder = Callable[[HeldModel, frozenset[str]], tuple[ir.Model, Pairs]]
_CALIBRATING, _UPDATING = "calibrating", "updating the statistics"


class Statistics:
    """Calibrates restored norms, and estimates running statistics anew.

    `learning` names the running statistics that a step updates. Both work on the batches of all the
    processes in `group`.
    """

    def __init__(
        self, state: TrainingState, placement: Placement, learning: Iterable[str], group: Group
    ) -> None:
        self._state, self._learning, self._group = state, frozenset(learning), group
        self._norms = state.held.settings.restored_norms
        forward = functools.cache(state.held.forward)
        self._without_spread = functools.lru_cache(256)(
            lambda shapes: without_spread(forward(), dict(shapes))
        )
        self._runner = functools.cache(functools.partial(_start, state, placement))

    def resting(self, feeds: Feeds) -> frozenset[str]:
        """Returns the variances of the norms that must use their running statistics on a batch."""
        examples, found = count_examples(feeds), frozenset[str]()
        if examples < FEWEST_EXAMPLES or not self._state.progress.calibrated:
            found = frozenset(norm.variance for norm in self._norms)
        if examples == 1 and not self._learning <= found.union(n.mean for n in self._norms):
            found |= self._without_spread(tuple((name, x.shape) for name, x in feeds.items()))
        return found & self._learning

    def calibrate(self, batches: Iterable[Feeds]) -> None:
        """Fits the restored norms to the data, unless that is done or the data is too little."""
        state, changes = self._state, dict[str, Array]()
        if state.progress.calibrated or not self._norms:
            return
        batches = list(batches) if state.averaged else batches
        for view in state.views:
            examples, found = self._measure(_CALIBRATING, calibration_graph, view, batches)
            if examples < FEWEST_EXAMPLES or not found:
                return
            for norm in (norm for norm in self._norms if norm.variance in self._learning):
                made = norm.calibrated(state.reader(view), found[norm.mean], found[norm.variance])
                changes |= {view.get(name, name): array for name, array in made.items()}
        with self._group.meeting(_CALIBRATING):
            state.commit(changes, calibrated=True)
        self._runner.cache_clear()

    def update(self, batches: Iterable[Feeds]) -> None:
        """Replaces the running statistics of the weights that are evaluated and exported."""
        state, view = self._state, self._state.views[-1]
        if self._learning:
            _, found = self._measure(_UPDATING, statistics_graph, view, batches)
            changes = {view.get(n, n): array for n, array in found.items() if n in self._learning}
            with self._group.meeting(_UPDATING):
                state.commit(changes, calibrated=state.progress.calibrated)

    def _measure(
        self, occasion: str, build: _Builder, view: View, batches: Iterable[Feeds]
    ) -> tuple[int, dict[str, Array]]:
        """Returns the number of examples in all the batches, and their statistics."""
        sizes = list[int]()

        def each() -> Iterator[Measured]:
            for feeds in batches:
                runner, pairs = self._runner(build, self.resting(feeds), bool(view))
                if runner is not None:
                    found = runner.run_on(self._state.progress.side, feeds)
                    sizes.append(count_examples(feeds))
                    names = (*pairs, *pairs.values())
                    yield sizes[-1], pairs, {name: found[successor(name)] for name in names}

        own = pooled(each())
        counts, parts = zip(*self._group.meet(occasion, (sum(sizes), own)), strict=True)
        norms = pooled(itertools.chain.from_iterable(parts))
        return sum(counts), {name: array for *_, found in norms for name, array in found.items()}


def _start(
    state: TrainingState,
    placement: Placement,
    build: _Builder,
    resting: frozenset[str],
    averaged: bool,
) -> tuple[BoundRunner | None, Pairs]:
    """Returns a session on the graph, unless it has nothing to measure."""
    model, pairs = build(state.held, resting)
    given = {value.name for value in model.graph.outputs}
    pairs = {mean: variance for mean, variance in pairs.items() if successor(mean) in given}
    read = functools.partial(state.buffers, state.views[-1 if averaged else 0])
    return (BoundRunner(model, placement, read, frequent=False) if pairs else None), pairs
