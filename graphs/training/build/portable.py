"""The training step as a file for other programs: public operators only, with its state inside."""

from collections.abc import Collection

import onnx_ir as ir

from ortgrad.graphs.convert.lower import lower_model
from ortgrad.graphs.training.build.weightless_model import Weights, fill
from ortgrad.opset.core.operator import INTERNAL_DOMAIN

VERSION_KEY = "ortgrad.training_graph"
VERSION = 1


def portable_step(
    step: ir.Model, held: Collection[str], changing: Collection[str], weights: Weights
) -> ir.Model:
    """State stays an input, with its present value as the default. Frozen weights do not."""
    model = lower_model(step, [INTERNAL_DOMAIN])
    for value in list(model.graph.inputs):
        if value.name in held:
            fill(value, weights)
            model.graph.register_initializer(value)
            if value.name not in changing:
                model.graph.inputs.remove(value)
    model.metadata_props[VERSION_KEY] = str(VERSION)
    return model
