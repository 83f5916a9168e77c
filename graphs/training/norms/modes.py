"""Decides which batch norms use the batch's statistics in a step, and which the running ones."""

from collections.abc import Container, Mapping

import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import fed_inputs, operand, set_attributes
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.ir.subgraphs import branch_nodes
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.table import attributes_of, operator_of

# With fewer examples, normalising takes away much of what tells them apart. The restored norms then
# use their running statistics, so that the model trains as the file has it.
FEWEST_EXAMPLES = 4


def batch_norms(model: ir.Model) -> list[ir.Node]:
    return [node for node in branch_nodes(model.graph) if operator_of(node) is BATCH_NORM_MIXED]


def learns(norm: ir.Node) -> bool:
    return bool(attributes_of(norm).get("training_mode"))


def momentum_of(norm: ir.Node) -> float:
    return float(BATCH_NORM_MIXED.bind(attributes_of(norm), norm.inputs).attributes["momentum"])


def set_modes(model: ir.Model, settings: Settings, resting: Container[str]) -> None:
    """Sets each norm's mode. One is frozen if a running statistic of it is frozen or `resting`.

    A norm whose statistics are no initializers does what the file says. The written model could not
    keep what it learnt.
    """
    frozen = set(settings.frozen)
    for node in batch_norms(model):
        sources = [origin(operand(node, port)) for port in (3, 4)]
        names = [source.name for source in sources if source]
        if settings.batch_norm == "frozen" or any(n in frozen or n in resting for n in names):
            set_attributes(node, training_mode=0)
        elif settings.batch_norm == "batch" and all(sources):
            momentum = min(momentum_of(node), settings.most_momentum)
            set_attributes(node, training_mode=1, momentum=momentum)


def without_spread(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> frozenset[str]:
    """Returns the variances of the norms that get one value for each channel from such feeds.

    Such a batch has no variance: the norm would give its bias, and forget its running variance.
    The model's inputs are given these shapes.
    """
    for value in fed_inputs(model.graph):
        value.shape = ir.Shape(shapes[value.name or ""])
    analysis, found = ShapeAnalysis(model), set()
    for node in batch_norms(model):
        shape, variance = list(analysis.shape(operand(node, 0)) or ()), origin(operand(node, 4))
        if shape and variance:
            del shape[-1 if attributes_of(node).get("channels_last") else 1]
            if all(size == 1 for size in shape):
                found.add(variance.name or "")
    return frozenset(found)
