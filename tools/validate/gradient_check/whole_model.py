"""Checks the finished gradient graph against a finite difference of the user's own model.

Once every rule is right, this finds what lies between them: the sums at fan-outs, and the mapping,
opset conversion and lowering that the graph went through.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.api import gradient_name, is_float_tensor
from ortgrad.graphs.reference.evaluate import NoReference
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.tools.validate.gradient_check.differences import (
    EPSILON,
    Probe,
    Pullback,
    WrongElement,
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
    unflat,
)

# A fault must show in this many probes. One cannot prove it, because kinks inside a model can
# cancel in its higher differences.
_CONFIRMATIONS = 2


@dataclasses.dataclass(frozen=True)
class WholeFault:
    gradient: ir.Value  # The output of the gradient graph that is wrong.
    shape: tuple[int, ...]
    element: WrongElement
    ratio: float


def check_whole(
    forward: ir.Model, backward: ir.Model, feeds: Mapping[str, Array], seed: int
) -> WholeFault | None:
    """Returns a fault of the whole gradient, or None. Raises NoReference if it cannot tell.

    The parameters are first moved off all kinks. On one, as in relu(x) - relu(-x) at zero, the
    chain rule need not give the derivative. The step is √ε, the best for a function that is only
    piecewise smooth, so that hardly any unit crosses its kink.
    """
    function, random = _ModelFunction(forward, backward, feeds, seed), np.random.default_rng(seed)
    if not (count := sum(array.size for array in function.variables.values())):
        return None
    require_room(count)
    x = flat(function.variables.values())
    sizes = np.where(np.isfinite(x) & (x != 0), np.abs(x), 1)
    failures = 0
    with np.errstate(all="ignore"):
        # Steps in proportion to tiny parameters can be lost to rounding inside the model. So what
        # they do not clear is tried again with a scale of at least one.
        for scales in (sizes, *[np.maximum(sizes, 1)] * _CONFIRMATIONS):
            steps = np.sqrt(EPSILON * scales * np.minimum(scales, 1))
            result = probe(function, beside(x, steps, scales, random), steps, random)
            if result.ratio <= 1 and (result.conclusive or not result.dy.size):
                return None
            # Right rules can give NaN together, as a root of summed squares does over zeros.
            failures += scales is not sizes and 1 < result.ratio < math.inf
        if failures < _CONFIRMATIONS:
            raise NoReference("the outputs or gradients are not finite and smooth enough")
        return function.fault(result)


class _ModelFunction:
    """Presents a model's float outputs as one function of all the tensors that get a gradient."""

    unit = 1.0

    def __init__(
        self, forward: ir.Model, backward: ir.Model, feeds: Mapping[str, Array], seed: int
    ) -> None:
        self._forward, self._backward = (
            _ModelEvaluator(forward, feeds, seed),
            _ModelEvaluator(backward, feeds, seed),
        )
        self.operations = len(backward.graph)
        results = {
            value.name: value for value in backward.graph.outputs[len(forward.graph.outputs) :]
        }
        fixed = ancestors((v for node in forward.graph for v in settings(node)), is_float_tensor)
        self._gradients = {
            value: results[gradient_name(name)]
            for name, value in self._forward.sources.items()
            if gradient_name(name) in results and value not in fixed
        }
        self.variables = self._forward.evaluator.run([], self._forward.feeds, self._gradients)
        seeds = self._backward.sources
        self._seeds = {
            value: seeds[gradient_name(value.name)]
            for value in forward.graph.outputs
            if gradient_name(value.name) in seeds
        }

    def value(self, x: Array) -> Array:
        return self.linearize(x)[0]

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        point = unflat(x, self.variables)
        outputs = self._forward.run(point, list(self._seeds))

        def pullback(dy: Array) -> Array:
            known = {self._backward.sources[v.name]: array for v, array in point.items()}
            known |= unflat(dy, {self._seeds[y]: array for y, array in outputs.items()})
            gradients = self._backward.run(known, list(self._gradients.values()))
            for array, (value, gradient) in zip(point.values(), gradients.items(), strict=True):
                if gradient.shape != array.shape:
                    raise NoReference(f"{value.name!r} does not have the shape of its tensor")
            return flat(gradients.values())

        return flat(map(widen, outputs.values())), pullback

    def constant_error(self, x: Array, dy: Array, direction: Array) -> float:
        """Returns zero: over a whole model no slope cancels, so the slack per node covers this."""
        return 0

    def fault(self, result: Probe) -> WholeFault:
        element = result.wrong_element()
        starts = np.cumsum([0, *(array.size for array in self.variables.values())])
        number = int(np.searchsorted(starts, element.index, side="right")) - 1
        value, array = list(self.variables.items())[number]
        element = dataclasses.replace(element, index=element.index - int(starts[number]))
        return WholeFault(self._gradients[value], array.shape, element, result.ratio)


class _ModelEvaluator:
    """Evaluates the part of a model that the wanted values depend on."""

    def __init__(self, model: ir.Model, feeds: Mapping[str, Array], seed: int) -> None:
        self._graph = graph = model.graph
        self.evaluator, self.feeds = UnroundedEvaluator(model, seed), by_value(graph.inputs, feeds)
        self.sources = {
            value.name: value for value in (*graph.inputs, *graph.initializers.values())
        }

    def run(self, known: Tensors, wanted: list[ir.Value]) -> Tensors:
        needed = ancestors(wanted)
        nodes = [node for node in self._graph if not needed.isdisjoint(node.outputs)]
        return self.evaluator.run(nodes, self.feeds | known, wanted)
