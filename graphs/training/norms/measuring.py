"""Builds the graphs that measure the statistics of batch norms on a batch, and train nothing."""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand, remove_dead
from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.step import TrainingPass, Variant
from ortgrad.graphs.training.norms.modes import batch_norms
from ortgrad.graphs.training.norms.statistics import Pairs, forget_the_past
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.table import attributes_of


def statistics_graph(held: HeldModel, resting: frozenset[str]) -> tuple[ir.Model, Pairs]:
    """Each norm that would learn in a step gives its batch's statistics as its next ones."""
    forward = TrainingPass(held, Variant(resting=resting), drops=False)
    pairs = forget_the_past(forward.model)
    for old, new in forward.keep_only(list(forward.model.graph.outputs)).items():
        forward.writer.carry(old, new)
    remove_dead(forward.model.graph)
    return forward.finished(), pairs


def calibration_graph(held: HeldModel, resting: frozenset[str]) -> tuple[ir.Model, Pairs]:
    """Gives the same for the restored norms alone, while they compute what they did before."""
    pairs = {norm.mean: norm.variance for norm in held.settings.restored_norms}
    forward = TrainingPass(held, Variant(resting=resting.union(pairs.values())), drops=False)
    forward.model.graph.outputs.clear()
    for node in batch_norms(forward.model):
        if operand(node, 3).name in pairs:
            learning = attributes_of(node) | {"training_mode": 1, "momentum": 0.0}
            with forward.writer.section(f"{node.name}/measure", after=node) as op:
                y, *found = op.ours(BATCH_NORM_MIXED, node.inputs, learning, outputs=3)
            y.type = node.outputs[0].type
            for port, value in zip((3, 4), found, strict=True):
                forward.writer.carry(operand(node, port), value)
    remove_dead(forward.model.graph)
    return forward.finished(), pairs
