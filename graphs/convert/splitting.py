"""Splits ORT's fused nodes back into the standard nodes that they were made of.

The parts are named after the node, and the one that gives its first output takes its very name. So
a verdict or an error still names the node of the user's file.
"""

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.autodiff.rules import has_users_rule
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import is_used, remove_dead, substitute
from ortgrad.graphs.ir.onnx_tools import is_well_formed, standard_opset
from ortgrad.graphs.ir.opset_builder import OpsetBuilder
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import NARROW_TYPES, Array
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.schemas import has_cpu_kernel
from ortgrad.opset.standard.shape_rules import MALFORMED


def split_fused_nodes(model: ir.Model, *, for_gradient: bool) -> None:
    """Splits the nodes that hold a convolution, and those that ORT runs only on a GPU.

    For a gradient it splits all but those with a user's rule. Training then meets only standard
    nodes, and a rule reads the forward values instead of computing them again.
    """

    def is_wanted(node: ir.Node) -> bool:
        if for_gradient:
            return not has_users_rule(node)
        return has_trait(node, Trait.WINDOWED) or not has_cpu_kernel(node.op_type, node.domain)

    fused = [n for n in model.graph.all_nodes() if has_trait(n, Trait.FUSED) and is_wanted(n)]
    if not fused:
        return
    names, analysis, opset = Names(model), ShapeAnalysis(model), standard_opset(model)
    for node in fused:
        op = _PartsBuilder(node, names, analysis, opset)
        try:
            results = _parts(op, node)
        except (Declined, *MALFORMED):  # The node stays, and whoever needs its parts says why.
            remove_dead(op.nodes)
            continue
        substitute(node, results, op.nodes)
        if last := results[0].producer():
            last.name = node.name
    infer_shapes(model)


class _PartsBuilder(OpsetBuilder):
    def __init__(self, node: ir.Node, names: Names, analysis: ShapeAnalysis, opset: int) -> None:
        super().__init__(node, names)
        self.opset, self._analysis = opset, analysis
        if node.outputs and node.outputs[0].dtype == ir.DataType.DOUBLE:
            self.float_type = ir.DataType.DOUBLE

    def known(self, value: ir.Value) -> ValueInfo:
        return self._analysis.info(value)

    def contents(self, value: ir.Value) -> Array | None:
        return self._analysis.constant(value)


def _parts(op: _PartsBuilder, node: ir.Node) -> Sequence[ir.Value]:
    """Adds the parts, and returns a new value for each named output.

    They compute in float32, as a fused kernel does inside. Only a convolution keeps narrow types,
    because ours has kernels for them.
    """
    decline_if(not (is_well_formed(node, op.opset) and node.outputs[0].name), "it is malformed")
    widens = not has_trait(node, Trait.WINDOWED)
    inputs = [op.cast(v) if v and widens and v.dtype in NARROW_TYPES else v for v in node.inputs]
    view = dataclasses.replace(Node.of(node, op.opset), inputs=inputs)
    results = record_of(node).decompose(op, view)
    decline_if(any(map(is_used, node.outputs[len(results) :])), "its other outputs are used")
    named: list[ir.Value] = []
    for output, result in zip(node.outputs, results, strict=False):
        if output.name:
            if widens and output.dtype in NARROW_TYPES:
                result = op("Cast", result, to=int(output.dtype))
            is_new = result.producer() in op.nodes and result not in named
            named.append(result if is_new else op("Identity", result))
    return named
