"""Converts a graph to plain lists and arrays, for the process that runs it in PyTorch."""

from typing import Any

import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.parameters import trainable
from ortgrad.opset.core.numerics import Array

_Kind = ir.AttributeType
_PLAIN_KINDS = (_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING)


def plain_graph(model: ir.Model) -> tuple[dict[str, Any], dict[str, Array]]:
    graph = model.graph
    fixed = [
        *graph.initializers.values(),
        *(n.outputs[0] for n in graph if n.op_type == "Constant"),
    ]
    tensors = {value.name or "": ir.convenience.get_const_tensor(value) for value in fixed}
    nodes = [
        {
            "op_type": node.op_type,
            "inputs": [value.name if value else "" for value in node.inputs],
            "output": node.outputs[0].name,
            "attributes": {
                name: attribute.value
                for name, attribute in node.attributes.items()
                if attribute.type in _PLAIN_KINDS
            },
        }
        for node in graph
        if node.op_type != "Constant"
    ]
    parameters = [value.name for value in trainable(model)]
    fields = {"nodes": nodes, "parameters": parameters, "output": graph.outputs[0].name}
    return fields, {name: tensor_array(t) for name, t in tensors.items() if t is not None}
