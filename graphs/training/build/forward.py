"""The forward pass that training and evaluation share, and the graph for evaluation."""

from collections.abc import Callable

import onnx_ir as ir

from ortgrad.graphs.autodiff.prepare import replace_dropout
from ortgrad.graphs.convert.api import convert_additions, map_model
from ortgrad.graphs.convert.casts import is_tensor
from ortgrad.graphs.convert.lower import LOWERED_OPSET
from ortgrad.graphs.convert.precision import set_precision
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.onnx_tools import raise_opset
from ortgrad.graphs.training.build.batch_axis import fixed_batch, free_batch
from ortgrad.graphs.training.build.export import switch_to_inference
from ortgrad.graphs.training.build.weightless_model import (
    WeightlessModel,
    Weights,
    make_inputs,
    make_masters,
)
from ortgrad.graphs.training.settings import Settings
from ortgrad.opset.core.numerics import PRECISIONS
from ortgrad.opset.core.shapes import declarable, shape_of


def forward_model(
    source: Callable[[], ir.Model], settings: Settings, opset: int = LOWERED_OPSET
) -> ir.Model:
    """The model on our operators, in the file's types, for any batch size if that can be had."""

    def mapped() -> ir.Model:
        model = map_model(
            source(), precision=settings.precision, math=settings.math, raise_old=True
        ).model
        model = raise_opset(model, opset)
        for value in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(value)
        return model

    model = mapped()
    if fixed_batch(model) is not None and not free_batch(model):
        model = mapped()
    analysis = infer_shapes(model)
    for value in filter(is_tensor, model.graph.outputs):  # A file may name a size that is fixed.
        pairs = list(zip(shape_of(value) or (), analysis.shape(value) or (), strict=False))
        sizes = declarable(size if isinstance(size, int) else name for name, size in pairs)
        value.shape = ir.Shape(sizes) if sizes else value.shape
    return model


def evaluation_graph(weightless: WeightlessModel, weights: Weights, settings: Settings) -> ir.Model:
    """The weights are inputs, under their own names."""

    def source() -> ir.Model:
        model = weightless.model(weights)
        switch_to_inference(model)
        return model

    model = forward_model(source, settings)
    make_masters(model, weightless.weight_names, weights)
    if settings.precision is not None:
        set_precision(model, PRECISIONS[settings.precision])
    replace_dropout(model, None)
    for value in [value for value in model.graph.outputs if not is_tensor(value)]:
        model.graph.outputs.remove(value)
    make_inputs(model, weightless.weight_names)
    return convert_additions(model)
