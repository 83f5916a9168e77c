"""Keeps a quantised file's own graph, and fills it with trained weights as codes and scales."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import copy_model, read_model, to_proto
from ortgrad.graphs.ir.editing import (
    is_standard,
    remove_dead,
    remove_unused_constants,
    set_attributes,
)
from ortgrad.graphs.quantization.masters import CODE_BITS, STORED_AS
from ortgrad.graphs.runtime.runner import Runner, session_options
from ortgrad.opset.core.numerics import FLOAT32, Array


def without_weights(model: ir.Model, names: Collection[str]) -> bytes:
    """Serializes the file's model, in which these tensors keep only their type and shape."""
    for value, tensor in _tensors(model, names).items():
        header = onnx.TensorProto(
            name=value.name, dims=tensor.shape.numpy(), data_type=tensor.dtype
        )
        _store(value, ir.TensorProtoTensor(header))
    return to_proto(model).SerializeToString()


def written_back(file: bytes, simulated: ir.Model, trained: Collection[str]) -> ir.Model:
    """Returns the file's model with the weights of its simulation, of which `trained` changed."""
    model, initializers = read_model(file), simulated.graph.initializers
    contents = {name: initializers[name].const_value for name in trained}
    computed, bits = _codes_and_scales(simulated)
    for value, old in _tensors(model, {*contents, *computed}).items():
        name, shape = value.name or "", tuple(old.shape.numpy())
        if name in computed:
            array = computed[name]
            if name in bits:
                array = array.astype(np.int64)
                array = array if array.shape == shape else _packed(array, bits[name], shape)
            _store(value, ir.tensor(array.astype(old.dtype.numpy()), name=name))
        elif (tensor := contents[name]) is not None:
            _store(value, tensor)
    return model


def _codes_and_scales(simulated: ir.Model) -> tuple[Mapping[str, Array], Mapping[str, int]]:
    """Runs the part of the graph that quantises the weights. Also returns the codes' widths.

    Every runtime rounds its divisions and products alike, so these are the bits that training saw.
    """
    model = copy_model(simulated)
    graph = model.graph
    nodes = {n.metadata_props[STORED_AS]: n for n in graph if STORED_AS in n.metadata_props}
    if not nodes:
        return {}, {}
    graph.outputs.clear()
    graph.outputs.extend(node.outputs[0] for node in nodes.values())
    remove_dead(graph)
    graph.inputs.clear()
    remove_unused_constants(graph.initializers.values())
    for value in graph.outputs:
        value.type = ir.TensorType(FLOAT32)
    results = Runner(model, session_options(None)).run(None, {})
    widths = {name: node.metadata_props.get(CODE_BITS) for name, node in nodes.items()}
    bits = {name: int(width) for name, width in widths.items() if width}
    return dict(zip(nodes, results, strict=True)), bits


def _packed(codes: Array, bits: int, shape: tuple[int, ...]) -> Array:
    """Packs each row into bytes, lowest bits first, and pads it to a whole number of blocks."""
    per_byte = 8 // bits
    width = math.prod(shape) // len(codes) * per_byte
    padded = np.pad(codes, [(0, 0), (0, width - codes.shape[1])]).reshape(*shape, per_byte)
    return np.asarray((padded << np.arange(0, 8, bits)).sum(-1))


def _tensors(model: ir.Model, names: Collection[str]) -> dict[ir.Value, ir.TensorProtocol]:
    constants = (node.outputs[0] for node in model.graph if is_standard(node, "Constant"))
    chosen = (v for v in (*model.graph.initializers.values(), *constants) if v.name in names)
    found = {value: ir.convenience.get_const_tensor(value) for value in chosen}
    return {value: tensor for value, tensor in found.items() if tensor is not None}


def _store(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    if (constant := value.producer()) is None:
        value.const_value = tensor
    else:
        constant.attributes.clear()
        set_attributes(constant, value=tensor)
