"""Turns the model being trained back into an ordinary one for inference."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.lower import lowered_file
from ortgrad.graphs.files.models import initializers, tensor_array
from ortgrad.graphs.ir.editing import (
    discard,
    hand_over,
    is_used,
    remove_unused_constants,
    set_attributes,
)
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.quantization.write_back import written_back
from ortgrad.graphs.training.build.weightless_model import WeightlessModel, Weights, make_masters
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, NARROW_TYPES
from ortgrad.opset.core.operator import DOMAINS
from ortgrad.opset.core.table import parameter_roles
from ortgrad.opset.standard.schemas import schema_of


def exported_model(weightless: WeightlessModel, weights: Weights, *, float32: bool) -> ir.Model:
    """Returns the file's model with these weights, for inference in stock ORT."""
    model, names = weightless.model(weights), weightless.weight_names
    if weightless.quantized is not None:
        model = written_back(weightless.quantized, model, names)
        stored = model.graph.initializers
        names = [name for name in names if name in stored and stored[name].dtype in DATA_TYPES]
    switch_to_inference(model)
    if float32:
        _widen(model, names, weights)
    return _standard_model(model)


def switch_to_inference(model: ir.Model) -> None:
    """Batch norm uses its running statistics, and Dropout does nothing. Both nodes stay."""
    for node in list(model.graph.all_nodes()):
        if "mean" in parameter_roles(node).values():
            _use_running_statistics(node)
        elif mode := _mode_input(node, standard_opset(model)):
            node.resize_inputs(1 + max(i for i, value in enumerate(node.inputs[:-1]) if value))
            discard(mode.producer())
            remove_unused_constants([mode])


def _mode_input(node: ir.Node, opset: int) -> ir.Value | None:
    """Returns the `training_mode` of a Dropout, or of ORT's fused one. It is their last input."""
    schema = schema_of(node.op_type, opset, node.domain)
    ports = zip(schema.inputs if schema else (), node.inputs, strict=False)
    return next((value for port, value in ports if port.name == "training_mode"), None)


def _standard_model(model: ir.Model) -> ir.Model:
    ours = any(node.domain in DOMAINS for node in model.graph.all_nodes())
    return lowered_file(model) if ours else model


def _widen(model: ir.Model, names: Collection[str], weights: Weights) -> None:
    """Put float32 wherever the model says bf16 or fp16, its inputs and outputs included."""
    make_masters(model, names, weights)
    nodes = list(model.graph.all_nodes())
    inputs = [value for graph in model.graphs() for value in graph.inputs]
    for value in (*inputs, *initializers(model), *(out for node in nodes for out in node.outputs)):
        if isinstance(value.type, ir.TensorType) and value.dtype in NARROW_TYPES:
            value.type = ir.TensorType(FLOAT32)
        if value.const_value is not None:
            value.const_value = _wide(value.const_value)
    for node in nodes:
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                set_attributes(node, **{name: _wide(attribute.as_tensor())})
            elif name in ("to", "dtype") and attribute.value in NARROW_TYPES:
                set_attributes(node, **{name: int(FLOAT32)})


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype not in NARROW_TYPES:
        return tensor
    return ir.Tensor(tensor_array(tensor).astype(np.float32), name=tensor.name)


def _use_running_statistics(node: ir.Node) -> None:
    if node.attributes.get_int("training_mode"):
        set_attributes(node, training_mode=0)
    if node.op_type != "BatchNormalization":
        return
    # In inference the standard operator has one output, and the statistics stay as they are.
    for value, source in zip(node.outputs[1:], [*node.inputs[3:5]] * 2, strict=False):
        if is_used(value):
            hand_over(value, copy := ir.Value())
            node.append(ir.node("Identity", [source], outputs=[copy]))
    node.resize_outputs(1)
