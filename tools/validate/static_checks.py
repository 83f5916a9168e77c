"""Finds the faults in standard nodes that show without running anything."""

import functools

import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state

from ortgrad.graphs.ir.onnx_tools import check_attributes, standard_opset
from ortgrad.graphs.runtime.footprint import check_fits
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.memory import REFERENCE_BYTES
from ortgrad.opset.core.table import describe


def check_standard_nodes(model: ir.Model) -> None:
    check_fits(model.graph, REFERENCE_BYTES)
    opset = standard_opset(model)
    for node in model.graph.all_nodes():
        if node.domain != "":
            continue
        with blame(describe(node)):
            if onnx.defs.has(node.op_type, opset, ""):
                _check_against_schema(node, opset)
            else:
                require(node.op_type in _known_to_ort(), f"opset {opset} has no such operator")


def _check_against_schema(node: ir.Node, opset: int) -> None:
    schema = onnx.defs.get_schema(node.op_type, opset)
    check_attributes(node, schema, opset)
    for name, declared in schema.attributes.items():
        require(name in node.attributes or not declared.required, f"attribute {name} is required")
    count = len(node.inputs)
    require(schema.min_input <= count <= schema.max_input, f"it cannot take {count} input(s)")


@functools.cache
def _known_to_ort() -> set[str]:
    """Returns the operators that ORT runs in the standard domain. A few are its own."""
    kernels = onnxruntime_pybind11_state.get_all_opkernel_def()
    return {kernel.op_name for kernel in kernels if not kernel.domain}
