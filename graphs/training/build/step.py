"""Builds the one graph that is a training step: forward, loss, backward and update."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.backward import add_backward
from ortgrad.graphs.autodiff.prepare import prepare, replace_dropout, running_statistics
from ortgrad.graphs.convert.api import convert_additions, map_model
from ortgrad.graphs.convert.casts import is_tensor
from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.convert.precision import set_precision
from ortgrad.graphs.ir.editing import remove_dead, set_attributes
from ortgrad.graphs.ir.onnx_tools import raise_opset, standard_opset
from ortgrad.graphs.ir.parameters import origin
from ortgrad.graphs.training.build.custom_loss import CustomLoss, describe_tensor
from ortgrad.graphs.training.build.export import switch_to_inference
from ortgrad.graphs.training.build.forward import forward_model
from ortgrad.graphs.training.build.losses import BuiltinLoss, Objective, total
from ortgrad.graphs.training.build.weightless_model import (
    WeightlessModel,
    Weights,
    make_inputs,
    make_masters,
)
from ortgrad.graphs.training.build.writer import StateShapes, StepWriter
from ortgrad.graphs.training.optimizers import begin_updates
from ortgrad.graphs.training.run.targets import Contract, TensorInfo
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.batch_norm.operators import BATCH_NORM_MIXED
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import FLOAT32, PRECISIONS
from ortgrad.opset.core.operator import VERSION
from ortgrad.opset.core.table import operator_of
from ortgrad.opset.pointwise.noise import NOISE

LEARNING_RATE = "train/learning_rate"
LOSS_SCALE = "train/loss_scale"
DROPOUT_KEY = "train/dropout_key"
STATUS = "train/status"

_INT64 = ir.DataType.INT64
_CLIP_MARGIN = 1e-6  # As in PyTorch's clip_grad_norm_.


@dataclasses.dataclass(frozen=True)
class Signature:
    """What the caller of a step must know."""

    inputs: tuple[TensorInfo, ...]  # The user's model's, as are the outputs.
    outputs: tuple[TensorInfo, ...]
    contract: Contract
    ranks: Mapping[str, int]  # Of the outputs that the loss receives.
    trained: tuple[str, ...]
    state: StateShapes
    controls: frozenset[str]


def shape_output(name: str) -> str:
    return f"train/shape/{name}"


def step_graph(
    weightless: WeightlessModel, weights: Weights, settings: Settings
) -> tuple[ir.Model, Signature]:
    """Weights and optimizer state are inputs, and those that change are outputs too."""
    custom = _loss_model(settings.loss, settings.math) if isinstance(settings.loss, bytes) else None
    opset = max(LOWERED_OPSET, standard_opset(custom) if custom else 0)
    model = forward_model(functools.partial(weightless.model, weights), settings, opset)
    model = prepare(model, settings.batch_norm)
    graph = model.graph
    inputs = tuple(map(describe_tensor, graph.inputs))
    outputs = tuple(describe_tensor(value) for value in graph.outputs if is_tensor(value))

    make_masters(model, weightless.weight_names, weights)
    _set_precision(model, settings.precision)
    _freeze_statistics(model, settings.frozen)
    writer = StepWriter(model)
    _seed_dropout(writer)
    loss = _choose_loss(model, settings, custom)
    graph.outputs.clear()
    remove_dead(graph, keep=set(loss.predictions.values()))
    statistics = running_statistics(model)
    parameters = _trained(model, weightless, settings)
    writer.notice_new_names()

    scale = writer.add_input(LOSS_SCALE) if _holds_fp16(model) else None
    with writer.section("train/loss") as op:
        objective = loss.write(writer, op, scale or 1.0)
        ranks = {name: _report_shape(writer, op, name, y) for name, y in loss.predictions.items()}
    gradients = add_backward(model, objective.seeds, parameters)
    _write_update(writer, settings, objective, gradients, statistics, scale)

    make_inputs(model, weightless.weight_names)
    controls = frozenset({LEARNING_RATE, LOSS_SCALE, DROPOUT_KEY} & {v.name for v in graph.inputs})
    trained = tuple(value.name or "" for value in parameters)
    signature = Signature(
        inputs, outputs, objective.contract, ranks, trained, writer.state, controls
    )
    return convert_additions(model), signature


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


def _freeze_statistics(model: ir.Model, frozen: Collection[str]) -> None:
    frozen = set(frozen)
    for node in model.graph:
        if operator_of(node) is BATCH_NORM_MIXED:
            sources = (value and origin(value) for value in node.inputs[3:])
            if any(source and source.name in frozen for source in sources):
                set_attributes(node, training_mode=0)


def _seed_dropout(writer: StepWriter) -> None:
    key = functools.cache(lambda: writer.add_input(DROPOUT_KEY, [2], _INT64))

    def noise(op: Builder, shape: ir.Value, stream: int) -> ir.Value:
        (result,) = op.ours(NOISE, [key(), shape], {"stream": stream})
        result.dtype = FLOAT32
        writer.model.opset_imports[NOISE.domain] = VERSION
        return result

    replace_dropout(writer.model, noise)


def _choose_loss(
    model: ir.Model, settings: Settings, custom: ir.Model | None
) -> BuiltinLoss | CustomLoss:
    outputs = {value.name or "": value for value in model.graph.outputs}
    if custom is None:
        assert isinstance(settings.loss, str)
        name = settings.output
        return BuiltinLoss(model, settings.loss, name, outputs[name], settings.ignore_index)
    custom = prepare(raise_opset(custom, standard_opset(model)))
    return CustomLoss(custom, outputs, settings.output)


def _trained(model: ir.Model, weightless: WeightlessModel, settings: Settings) -> list[ir.Value]:
    frozen = set(settings.frozen)
    free = [model.graph.initializers[name] for name in weightless.parameters if name not in frozen]
    require(bool(free), "every parameter is frozen")
    used = [value for value in free if value.uses()]
    require(bool(used), "the loss depends on no parameter that is free to train")
    return used


def _report_shape(writer: StepWriter, op: Builder, name: str, prediction: ir.Value) -> int:
    """The caller compares the shape with the target's, which might otherwise be broadcast."""
    if prediction.shape is None:
        raise InputError(f"the rank of output {name!r} is unknown; declare its shape")
    rank = len(prediction.shape)
    writer.add_output(op("Shape", prediction), shape_output(name), [rank], _INT64)
    return rank


def _write_update(
    writer: StepWriter,
    settings: Settings,
    objective: Objective,
    gradients: Mapping[ir.Value, ir.Value],
    statistics: Mapping[ir.Value, ir.Value],
    scale: ir.Value | None,
) -> None:
    writer.notice_new_names()
    with writer.section("train/optimizer", after=objective.loss.producer()) as op:
        update = begin_updates(settings.optimizer, writer, op, writer.add_input(LEARNING_RATE))
        factor = scale and 1.0 / scale

    squares = []
    for parameter, gradient in gradients.items():
        with writer.section(f"train/norm/{parameter.name}", after=gradient.producer()) as op:
            true = gradient * factor if factor else gradient
            squares.append(total(op, true * true, len(parameter.shape or ())))
    with writer.section("train/check") as op:
        norm = op("Sqrt", functools.reduce(operator.add, squares))
        _write_status(writer, op, objective.loss, norm, statistics.values())
        if settings.clip_norm is not None:
            shrink = op("Min", settings.clip_norm / (norm + _CLIP_MARGIN), 1.0)
            factor = shrink * factor if factor else shrink

    for (parameter, gradient), square in zip(gradients.items(), squares, strict=True):
        # Unless it must wait for the norm, a gradient is used and freed while it is in the cache.
        after = square.producer() if settings.clip_norm is None else None
        with writer.section(f"train/update/{parameter.name}", after) as op:
            true = gradient * factor if factor else gradient
            writer.carry(parameter, update(op, parameter, true))
    for old, new in statistics.items():
        writer.carry(old, new)


def _write_status(
    writer: StepWriter,
    op: Builder,
    loss: ir.Value,
    norm: ir.Value,
    statistics: Collection[ir.Value],
) -> None:
    """The loss and the gradient's norm. A step counts only if both are finite."""
    if statistics:  # A variance can overflow while every gradient stays finite.
        norm = norm + total(op, op.concat(*statistics) * 0.0, 1)
    writer.add_output(op("Where", np.array([True, False]), loss, norm), STATUS, [2])
