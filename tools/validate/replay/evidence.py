"""Cuts a failing span out of its model, with the tensors that it really had."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.convert.casts import insert_casts
from ortgrad.graphs.files.models import tensor_array, to_proto
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import reads
from ortgrad.graphs.reference.evaluate import declare
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.opset.core.table import subgraphs_of
from ortgrad.tools.report import Evidence
from ortgrad.tools.validate.replay.walk import Finding


def collect_evidence(
    model: ir.Model, finding: Finding, trace: Mapping[str, Array]
) -> Evidence | None:
    """Returns None if the span takes or gives anything but tensors."""
    inner = {n for node in finding.span for graph in subgraphs_of(node) for n in graph.all_nodes()}
    nodes = [node for node in finding.span if node not in inner]
    edges = (value for node in nodes for value in (*reads(node), *node.outputs))
    if not all(isinstance(trace[v.name or ""], np.ndarray) for v in edges if v.name in trace):
        return None
    made = {value for node in nodes for value in node.outputs}
    inputs, weights = {}, {}
    for value in (value for node in nodes for value in reads(node)):
        name = value.name or ""
        if value in made:
            continue
        if value.const_value is not None and not (value.is_graph_input() and name in trace):
            weights[name] = tensor_array(value.const_value)
        elif name in trace:
            inputs[name] = in_type_of(value, trace[name])

    outputs = {finding.node.outputs[index]: index for index in finding.got}
    expected = {
        value.name or "": in_type_of(value, finding.expectations[index].value)
        for value, index in outputs.items()
    }
    protos = [ir.serde.serialize_node(node) for node in nodes]
    piece = standalone_model(model, protos, inputs, expected, weights)
    infer_shapes(piece)
    observed = {value.name or "": finding.got[index] for value, index in outputs.items()}
    return Evidence(to_proto(piece), inputs, expected, observed, finding.comparison.ratios)


def standalone_model(
    origin: ir.Model,
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    weights: Mapping[str, Array],
) -> ir.Model:
    """Builds a model of nodes cut out of `origin`. The arrays give its types and shapes."""
    graph = onnx.helper.make_graph(
        nodes,
        "repro",
        [declare(name, array) for name, array in inputs.items()],
        [declare(name, array) for name, array in outputs.items()],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid(*opset) for opset in origin.opset_imports.items()]
    version = max(origin.ir_version, 4)  # Before that, every initializer had to be an input.
    model = ir.from_proto(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version))
    insert_casts(model)
    return model


def in_type_of(value: ir.Value, array: Array) -> Array:
    """Converts an array to the value's type, or to float32 if it is a float of unknown type."""
    if value.dtype is None:
        return array.astype(np.float32) if is_float(array.dtype) else array
    with np.errstate(all="ignore"):
        return array.astype(value.dtype.numpy())
