"""Follows running statistics from a norm back to their initializers, and pools measured ones."""

import collections
import functools
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.backward import add_backward
from ortgrad.graphs.autodiff.prepare import running_statistics
from ortgrad.graphs.ir.editing import hand_over, is_standard, operand, optional, set_attributes
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.training.norms.modes import batch_norms, learns
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.table import has_trait, parameter_roles
from ortgrad.opset.core.traits import Trait

# Maps the name of each running mean to that of its variance.
Pairs = Mapping[str, str]
# Holds a number of examples, the names of the statistics measured on them, and their values.
Measured = tuple[int, Pairs, Mapping[str, Array]]

_HANDS_ON = Trait.CASTS | Trait.MOVES_DATA


def lift_statistics(model: ir.Model) -> None:
    """Turns each Constant node that holds a running statistic into an initializer."""
    for norm in list(model.graph):
        ports = (i for i, role in parameter_roles(norm).items() if role in ("mean", "variance"))
        for value in [optional(norm, port) for port in ports]:
            while value and (node := value.producer()) and has_trait(node, _HANDS_ON):
                value = node.inputs[0]
            if value and (node := value.producer()) and is_standard(node, "Constant"):
                lifted = ir.Value(const_value=ir.convenience.get_const_tensor(value))
                hand_over(value, lifted)
                model.graph.remove(node, safe=True)
                model.graph.register_initializer(lifted)


def next_statistics(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """Returns the value after a step of each initializer that a norm in training mode updates.

    A norm may read its statistics repeated or in part, as an instance norm reads them once for each
    example. An element then becomes the mean of the new values at the places where it was read.
    The gradient of the nodes on the way sums over just those places.
    """
    updated = running_statistics(model)
    names = Names(model)
    op = Builder(model.graph, names, "train/statistics")
    new_values = collections.defaultdict[ir.Value, list[ir.Value]](list)
    for node in filter(learns, batch_norms(model)):
        for port, new in zip((3, 4), node.outputs[1:3], strict=True):
            source = origin(operand(node, port))
            if source is not None and source not in updated and node.graph is model.graph:
                new.name, new.dtype = new.name or names.fresh(f"{node.name}/running"), FLOAT32
                new_values[operand(node, port)].append(new)
    if not new_values:
        return updated

    sources = list(dict.fromkeys(filter(None, map(origin, new_values))))
    add = functools.partial(op, "Add")
    totals = {old: functools.reduce(add, news) for old, news in new_values.items()}
    ones = {old: op.expand_like(float(len(news)), old) for old, news in new_values.items()}
    sums, counts = (add_backward(model, seeds, sources) for seeds in (totals, ones))
    op = Builder(model.graph, Names(model), "train/statistics")
    for source in sources:
        mean = op("Div", sums[source], op("Max", counts[source], 1.0))
        updated[source] = op("Where", op("Greater", counts[source], 0.0), mean, source)
    return updated


def forget_the_past(model: ir.Model) -> Pairs:
    """Makes the running statistics after a run those of its batch alone, and returns their names.

    A layer that is applied several times gets the mean over those.
    """
    pairs, earlier = {}, collections.Counter[str]()
    for node in filter(learns, batch_norms(model)):
        mean, variance = (origin(operand(node, port)) for port in (3, 4))
        if mean and variance and mean.name and variance.name:
            pairs[mean.name], count = variance.name, earlier[mean.name]
            set_attributes(node, momentum=count / (count + 1))
            earlier[mean.name] += mean.shape == operand(node, 3).shape
    return pairs


def pooled(batches: Iterable[Measured]) -> list[Measured]:
    """Returns for each norm the statistics of all its examples, which can be pooled again.

    The variance includes that between the batches, so it is right even if those are small.
    A batch with a statistic that is not finite is left out.
    """
    examples, result = collections.Counter[tuple[str, str]](), dict[str, Array]()
    for size, pairs, found in batches:
        if not all(np.isfinite(array).all() for array in found.values()):
            continue
        for mean, variance in pairs.items():
            examples[mean, variance] += size
            share = np.float64(size / examples[mean, variance])
            gap = found[mean] - result.get(mean, np.zeros(()))
            within = result.get(variance, 0) * (1 - share) + found[variance] * share
            result[mean] = result.get(mean, 0) + gap * share
            result[variance] = within + gap**2 * share * (1 - share)
    return [
        (size, {mean: variance}, {mean: result[mean], variance: result[variance]})
        for (mean, variance), size in examples.items()
    ]
