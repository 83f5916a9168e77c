"""Small models, and stock ORT to run them on."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ortgrad
from ortgrad.graphs.runtime.runner import Runner, session_options
from support.data import F32, normal

EXPORTED = Path(__file__).parents[1] / "models"
MAPPED_TYPES = {"Conv", "ConvTranspose", "BatchNormalization", "Resize", "Upsample"}


def parse(graph, opset=21, **initializers):
    """A model from ONNX's text syntax. Nodes may use the domain `ai.ortgrad`."""
    domains = f'"": {opset}' + (', "ai.ortgrad": 1' if "ai.ortgrad" in graph else "")
    domains += ', "com.microsoft": 1' if "com.microsoft" in graph else ""
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> test {graph}")
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def declare(name, array, dynamic=()):
    shape = [f"{name}{axis}" if axis in dynamic else size for axis, size in enumerate(array.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def model_of(node, inputs, opset=21, **initializers):
    """A model of one node, whose outputs have no declared type."""
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    tensors = [numpy_helper.from_array(array, name) for name, array in initializers.items()]
    graph = helper.make_graph([node], "test", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(node.domain, 1)] if node.domain else []
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def sampled(names, *others):
    """Returns a test case for each model. The U-Net's many exports are slow, all but one."""
    slow = {name for name in names if name.startswith("unet.")} - {"unet.legacy.train.f32.onnx"}
    return [pytest.param(n, *others, marks=[pytest.mark.slow] * (n in slow)) for n in names]


def run_stock(model, feeds):
    """On ORT without our library. Unlike a bare session, this passes bf16 in and out."""
    return Runner(ir.from_proto(model), session_options(None)).run(None, feeds)


def bare_session(model, threads=1, *, ours=False):
    """ORT, with or without our kernels. None of our Python checks the model."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if ours:
        ortgrad.register(options)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def all_nodes(model):
    return list(ir.from_proto(model).graph.all_nodes())


def unmapped(model):
    """The standard nodes that should have become ours."""
    return [
        node.name
        for node in all_nodes(model)
        if node.op_type in MAPPED_TYPES
        and node.attributes.get_string("mode", "nearest") == "nearest"
    ]


def in_float32(model):
    """The same file with float32 wherever it said bf16, made without ortgrad."""
    wide, narrow = onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16
    model = onnx.ModelProto.FromString(model.SerializeToString())
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == narrow:
            values = onnx.numpy_helper.to_array(tensor).astype("float32")
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == narrow:
            attribute.i = wide
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = wide
    return model


def load_exported(name, image_size=None):
    model = onnx.load(EXPORTED / name)
    if image_size is not None:
        del model.graph.value_info[:]
        for value in (*model.graph.input, *model.graph.output):
            for dim in value.type.tensor_type.shape.dim[2:]:
                dim.dim_value = image_size
    return model


def narrow_resnet_weights():
    """ResNet-18's parameter names at an eighth of its width, so the example needs no download."""
    weights = {"fc.weight": normal((1000, 64)), "fc.bias": normal((1000,))}

    def add(conv, norm, *shape):
        weights[f"{conv}.weight"] = normal(shape) / np.float32(np.sqrt(np.prod(shape[1:])))
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = np.full(shape[0], part in ("weight", "running_var"), F32)

    add("conv1", "bn1", 8, 3, 7, 7)
    inputs = 8
    for layer, width in enumerate((8, 16, 32, 64), 1):
        for block in (f"layer{layer}.0", f"layer{layer}.1"):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1, 1)
            inputs = width
    return weights
