"""Joins a loss that is a Python function to the model, by way of two graphs.

The first runs the forward pass and returns the outputs. The second takes the function's gradients
as inputs, and runs the forward pass again before the backward one, so that no activation has to
leave a session. Dropout draws the same masks in both, and any other random tensor is handed over.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from ortgrad.graphs.convert.casts import is_tensor
from ortgrad.graphs.training.build.losses import Objective
from ortgrad.graphs.training.build.writer import StepWriter
from ortgrad.graphs.training.run.targets import Contract
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

OUTPUT, DRAWN = "train/output/", "train/drawn/"


def seed_input(output: str) -> str:
    return f"train/seed/{output}"


def differentiable(outputs: Mapping[str, ir.Value]) -> list[str]:
    return [name for name, value in outputs.items() if value.dtype in DATA_TYPES]


def report_outputs(writer: StepWriter, outputs: Mapping[str, ir.Value]) -> None:
    """Makes the first graph. Narrow outputs are given in float32, for NumPy's sake."""
    reported = {OUTPUT + name: value for name, value in outputs.items() if is_tensor(value)}
    with writer.section("train/outputs") as op:
        for name, value in (reported | _drawn(writer.model)).items():
            assert value.dtype is not None
            widens = name in reported and value.dtype in DATA_TYPES
            dtype = FLOAT32 if widens else value.dtype
            writer.add_output(op("Identity", op.cast(value, dtype)), name, _rank(value), dtype)


class GivenGradients:
    """Stands for the loss in the second graph. `names` are the outputs that have a gradient."""

    def __init__(
        self, writer: StepWriter, outputs: Mapping[str, ir.Value], names: Collection[str]
    ) -> None:
        self.predictions = {name: outputs[name] for name in names}
        for name, value in _drawn(writer.model).items():
            assert value.dtype is not None
            value.replace_all_uses_with(writer.add_input(name, _rank(value), value.dtype))

    def write(self, writer: StepWriter, op: Builder, scale: ir.Value | float) -> Objective:
        seeds = {}
        for name, y in self.predictions.items():
            assert y.dtype is not None
            # The Reshape tells the shape analysis that the gradient has the output's sizes.
            given = op("Reshape", writer.add_input(seed_input(name), [None]), op("Shape", y))
            seed = given * scale
            seed.type, seed.shape = ir.TensorType(FLOAT32), y.shape
            seeds[y] = op.cast(seed, y.dtype)
        return Objective(op.value(0.0), seeds, Contract({}, ()))


def _drawn(model: ir.Model) -> dict[str, ir.Value]:
    random = [node.outputs[0] for node in model.graph if has_trait(node, Trait.RANDOM)]
    return {f"{DRAWN}{index}": value for index, value in enumerate(random)}


def _rank(value: ir.Value) -> list[None]:
    if value.shape is None:
        raise InputError(f"the rank of {value.name!r} is unknown; declare its shape")
    return [None] * len(value.shape)
