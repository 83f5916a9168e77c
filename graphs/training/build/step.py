"""Builds the graphs that train.

A plain step is one graph: forward, loss, backward and update. Where something has to happen between
the gradients and the update, one graph adds the gradients to their sums, and a second applies them.
In all of them, weights and state are inputs, and those that change are outputs too.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import onnx_ir as ir

from ortgrad.graphs.autodiff.backward import add_backward
from ortgrad.graphs.autodiff.prepare import prepare, replace_dropout
from ortgrad.graphs.convert.api import convert_additions, map_model
from ortgrad.graphs.convert.casts import is_tensor
from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.convert.precision import set_precision
from ortgrad.graphs.ir.editing import reachable, reads, remove_dead
from ortgrad.graphs.ir.onnx_tools import raise_opset, standard_opset
from ortgrad.graphs.quantization.ranges import next_ranges
from ortgrad.graphs.training.build.custom_loss import CustomLoss, describe_tensor
from ortgrad.graphs.training.build.export import switch_to_inference
from ortgrad.graphs.training.build.forward import HeldModel
from ortgrad.graphs.training.build.losses import BuiltinLoss
from ortgrad.graphs.training.build.python_loss import GivenGradients, differentiable, report_outputs
from ortgrad.graphs.training.build.update import (
    GRADIENT_FACTOR,
    Gradients,
    average_statistics,
    sum_name,
)
from ortgrad.graphs.training.build.weightless_model import make_inputs
from ortgrad.graphs.training.build.writer import StateShapes, StepWriter
from ortgrad.graphs.training.norms.modes import set_modes
from ortgrad.graphs.training.norms.statistics import next_statistics
from ortgrad.graphs.training.run.targets import Contract, TensorInfo
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import FLOAT32, PRECISIONS
from ortgrad.opset.core.operator import VERSION
from ortgrad.opset.pointwise.noise import NOISE

LOSS_SCALE = "train/loss_scale"
DROPOUT_KEY = "train/dropout_key"

_INT64 = ir.DataType.INT64
_IR_VERSION = 9


@dataclasses.dataclass(frozen=True)
class Variant:
    """Holds the properties of a batch that need a step graph of their own."""

    soft: bool = False  # Whether the target holds probabilities in place of labels.
    resting: frozenset[str] = frozenset()  # The running variances of the norms that stay frozen.
    outputs: tuple[str, ...] = ()  # Those for which a Python loss gave a gradient.


@dataclasses.dataclass(frozen=True)
class Signature:
    """What the caller of a step must know."""

    inputs: tuple[TensorInfo, ...]  # The user's model's, as are the outputs.
    outputs: tuple[TensorInfo, ...]
    contract: Contract
    ranks: Mapping[str, int]  # Of the outputs that the loss receives.
    trained: tuple[str, ...]
    statistics: tuple[str, ...]  # The running statistics that it updates.
    state: StateShapes
    scales_the_loss: bool


def shape_output(name: str) -> str:
    return f"train/shape/{name}"


class TrainingPass:
    """The forward pass in training mode, which one of the methods completes to a graph."""

    def __init__(self, held: HeldModel, variant: Variant, *, drops: bool = True) -> None:
        self._held, self._variant, settings = held, variant, held.settings
        loss = settings.loss
        self._custom = _loss_model(loss, settings.math) if isinstance(loss, bytes) else None
        opset = max(LOWERED_OPSET, standard_opset(self._custom) if self._custom else 0)
        self.model = model = prepare(held.forward(opset))
        self._inputs = tuple(map(describe_tensor, model.graph.inputs))
        self._infos = tuple(map(describe_tensor, filter(is_tensor, model.graph.outputs)))
        names = [value.name or "" for value in model.graph.outputs]

        held.make_variables(model)
        _set_precision(model, settings.precision)
        set_modes(model, settings, variant.resting)
        self.writer = StepWriter(model)
        if drops:
            _seed_dropout(self.writer)
        else:
            replace_dropout(model, None)
        self._outputs = dict(zip(names, model.graph.outputs, strict=True))

    def step(self) -> tuple[ir.Model, Signature]:
        """Adds the loss and the backward pass, and then applies the gradients or sums them."""
        model, writer, settings = self.model, self.writer, self._held.settings
        loss = self._loss()
        statistics = self.keep_only(loss.predictions.values())
        parameters = self._trained(loss.predictions.values())
        scale = writer.add_input(LOSS_SCALE) if _holds_fp16(model) else None
        with writer.section("train/loss") as op:
            objective = loss.write(writer, op, scale or 1.0)
            checked = {} if isinstance(loss, GivenGradients) else loss.predictions
            ranks = {name: _report_shape(writer, op, name, y) for name, y in checked.items()}
            unscale = scale and 1.0 / scale
        loss_ends = op.nodes[-1]
        values = add_backward(model, objective.seeds, parameters)

        writer.notice_new_names()
        gradients = Gradients(writer, values, unscale)
        gradients.report(objective.loss, statistics.values())
        if settings.is_fused:
            gradients.apply(settings, loss_ends)
            average_statistics(writer, settings, statistics)
        else:
            gradients.accumulate()
        for old, new in statistics.items():
            writer.carry(old, new)
        signature = self._signature(objective.contract, ranks, parameters, statistics)
        return self.finished(), signature

    def outputs(self) -> tuple[ir.Model, Signature]:
        """Ends the graph at the model's outputs, for a Python loss.

        The signature is that of a step for which every output has a gradient.
        """
        floats = [self._outputs[name] for name in differentiable(self._outputs)]
        self.model.graph.outputs.clear()
        report_outputs(self.writer, self._outputs)
        statistics = self.keep_only(self.model.graph.outputs)
        signature = self._signature(Contract({}, ()), {}, self._trained(floats), statistics)
        remove_dead(self.model.graph)
        return self.finished(), signature

    def keep_only(self, values: Collection[ir.Value]) -> dict[ir.Value, ir.Value]:
        """Removes what these values do not need. Returns the next value of each statistic left."""
        graph, values = self.model.graph, set(values)
        for output in [each for each in graph.outputs if each in self._outputs.values()]:
            graph.outputs.remove(output)
        remove_dead(graph, keep=values)
        statistics = next_statistics(self.model)
        statistics |= next_ranges(self.model, self._held.settings.frozen)
        self.writer.notice_new_names()
        return statistics

    def finished(self) -> ir.Model:
        make_inputs(self.model, self._held.names)
        return convert_additions(self.model)

    def _loss(self) -> BuiltinLoss | CustomLoss | GivenGradients:
        settings, outputs = self._held.settings, self._outputs
        if callable(settings.loss):
            self.model.graph.outputs.clear()
            return GivenGradients(self.writer, outputs, self._variant.outputs)
        if self._custom is None:
            return BuiltinLoss(self.model, settings, outputs[settings.output], self._variant.soft)
        custom = prepare(raise_opset(self._custom, standard_opset(self.model)))
        return CustomLoss(custom, outputs, settings.output)

    def _trained(self, predictions: Collection[ir.Value]) -> list[ir.Value]:
        frozen, graph = set(self._held.settings.frozen), self.model.graph
        free = [graph.initializers[name] for name in self._held.parameters if name not in frozen]
        require(bool(free), "every parameter is frozen")
        needed = reachable(predictions, lambda v: reads(n) if (n := v.producer()) else ())
        used = [value for value in free if value in needed]
        require(bool(used), "the loss depends on no parameter that is free to train")
        return used

    def _signature(
        self,
        contract: Contract,
        ranks: Mapping[str, int],
        parameters: Collection[ir.Value],
        statistics: Collection[ir.Value],
    ) -> Signature:
        trained, updated = (tuple(v.name or "" for v in each) for each in (parameters, statistics))
        ends, state = (self._inputs, self._infos), self.writer.state
        return Signature(*ends, contract, ranks, trained, updated, state, _holds_fp16(self.model))


def update_graph(
    held: HeldModel, parameters: Collection[str], statistics: Collection[str]
) -> tuple[ir.Model, StateShapes]:
    """Returns the graph that applies these parameters' sums of gradients, and its state."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": LOWERED_OPSET}, name="update")
    writer, shapes = StepWriter(ir.Model(graph, ir_version=_IR_VERSION)), held.shapes
    sums = {
        writer.add_input(name, shapes[name]): writer.add_input(sum_name(name), shapes[name])
        for name in parameters
    }
    gradients = Gradients(writer, sums, writer.add_input(GRADIENT_FACTOR))
    gradients.report(0.0, ())
    gradients.apply(held.settings, None)
    if held.settings.ema is not None:
        present = [writer.add_input(name, shapes[name]) for name in statistics]
        average_statistics(writer, held.settings, {value: value for value in present})
    return writer.model, writer.state


def _loss_model(source: bytes, math: str | None) -> ir.Model:
    with blame("the loss"):
        model = map_model(source, precision=None, math=math, raise_old=True).model
    switch_to_inference(model)
    return model


def _set_precision(model: ir.Model, precision: str | None) -> None:
    """Only the forward pass is narrowed. The backward pass follows it, and the rest is float32."""
    if precision is not None:
        outputs = list(model.graph.outputs)
        model.graph.outputs.clear()  # A graph's outputs would keep their types.
        set_precision(model, PRECISIONS[precision])
        model.graph.outputs.extend(outputs)


def _holds_fp16(model: ir.Model) -> bool:
    return any(value.dtype == ir.DataType.FLOAT16 for node in model.graph for value in node.outputs)


def _seed_dropout(writer: StepWriter) -> None:
    key = functools.cache(lambda: writer.add_input(DROPOUT_KEY, [2], _INT64))

    def noise(op: Builder, shape: ir.Value, stream: int) -> ir.Value:
        (result,) = op.ours(NOISE, [key(), shape], {"stream": stream})
        result.dtype = FLOAT32
        writer.model.opset_imports[NOISE.domain] = VERSION
        return result

    replace_dropout(writer.model, noise)


def _report_shape(writer: StepWriter, op: Builder, name: str, prediction: ir.Value) -> int:
    """The caller compares the shape with the target's, which might otherwise be broadcast."""
    if prediction.shape is None:
        raise InputError(f"the rank of output {name!r} is unknown; declare its shape")
    rank = len(prediction.shape)
    writer.add_output(op("Shape", prediction), shape_output(name), [rank], _INT64)
    return rank
