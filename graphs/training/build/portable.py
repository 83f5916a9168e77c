"""The training step as a file for other programs: one model, with its state inside."""

import dataclasses
from collections.abc import Callable, Collection

import onnx_ir as ir

from ortgrad.graphs.convert.lower import lowered_file
from ortgrad.graphs.convert.optimized import optimized_file
from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.step import TrainingPass, Variant
from ortgrad.graphs.training.build.weightless_model import fill
from ortgrad.graphs.training.build.writer import StepWriter, successor
from ortgrad.graphs.training.norms.restored import EPSILON, RestoredNorm, folding
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import INTERNAL_DOMAIN

VERSION_KEY = "ortgrad.training_graph"
VERSION = 1


def portable_step(held: HeldModel, *, restores_norms: bool, optimize: bool) -> ir.Model:
    """Returns one plain step, which neither accumulates nor averages.

    State stays an input, with its present value as the default. Frozen weights do not.
    """
    require(not callable(held.settings.loss), "a training graph cannot hold a Python loss")
    norms = held.settings.restored_norms
    weights, norms = folding(norms, held.weights), norms if restores_norms else ()
    plain = dataclasses.replace(
        held.settings, accumulate=1, ema=None, parallel=False, restored_norms=norms
    )
    held = HeldModel(held.weightless, plain, weights)
    step, signature = TrainingPass(held, Variant()).step()
    _keep_state_folded(step, [norm for norm in norms if norm.weight in signature.state])
    model = step if optimize else lowered_file(step, [INTERNAL_DOMAIN])
    for value in list(model.graph.inputs):
        if value.name in held.shapes or value.name in signature.state:
            fill(value, weights)
            model.graph.register_initializer(value)
            if value.name not in signature.state:
                model.graph.inputs.remove(value)
    model.metadata_props[VERSION_KEY] = str(VERSION)
    return optimized_file(model, training=True) if optimize else model


def _keep_state_folded(model: ir.Model, norms: Collection[RestoredNorm]) -> None:
    """Unfolds each filter and bias as it comes in, and folds it as it goes out.

    So the state under a name of the model is always that model's weight.
    """
    graph, writer = model.graph, StepWriter(model)
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}

    def gains(op: Builder, norm: RestoredNorm, at: Callable[[str], str]) -> list[ir.Value]:
        """Returns the factor that folding puts on the filter, and what it takes from the bias."""
        gain = ends[at(norm.scale)] / op("Sqrt", ends[at(norm.variance)] + EPSILON)
        shape = norm.along_filter(len(ends[norm.weight].shape or ()))
        return [op("Reshape", gain, shape), ends[at(norm.mean)] * gain]

    for norm in norms:
        weight, bias = ends[norm.weight], ends[norm.bias]
        readers = [weight.uses(), bias.uses()]
        with writer.section(f"train/unfold/{norm.weight}") as op:
            factor, offset = gains(op, norm, str)
            for uses, unfolded in zip(readers, (weight / factor, bias + offset), strict=True):
                for node, port in uses:
                    node.replace_input_with(port, unfolded)
        with writer.section(f"train/fold/{norm.weight}") as op:
            factor, offset = gains(op, norm, successor)
            weight, bias = ends[successor(norm.weight)], ends[successor(norm.bias)]
            for old, new in ((weight, weight * factor), (bias, bias - offset)):
                old.name, new.name = new.name, old.name
                new.type, new.shape = ir.TensorType(FLOAT32), old.shape
                graph.outputs[graph.outputs.index(old)] = new
    graph.sort()
