"""Rewrites our operators as standard ONNX."""

from collections.abc import Collection

import onnx
import onnx_ir as ir

from ortgrad.graphs.convert.casts import insert_casts
from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import ModelSource, to_proto
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import operand, substitute
from ortgrad.graphs.ir.onnx_tools import raise_opset
from ortgrad.graphs.runtime.miscompiles import hide_from_optimizers
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError, blame
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import DOMAINS, Operator
from ortgrad.opset.core.table import attributes_of, describe, operator_of

# The first with every Resize mode of ours, and a ScatterElements that adds.
LOWERED_OPSET = 19


def lower(model: ModelSource) -> onnx.ModelProto:
    """Return the model as standard ONNX, which stock ORT runs without ortgrad.

    Results are computed in float32 and rounded where the original rounds them. A model that holds
    any of ortgrad's operators is raised to opset 19 if it is older.
    """
    return to_proto(lowered_file(load_model(model)))


def lowered_file(model: ir.Model, domains: Collection[str] = DOMAINS) -> ir.Model:
    """Returns the lowered model as it is saved. The argument is used up."""
    return hide_from_optimizers(lower_model(model, domains))


def lower_model(model: ir.Model, domains: Collection[str] = DOMAINS) -> ir.Model:
    """Lower the operators of `domains`. The argument is used up."""
    if any(node.domain in domains for node in model.graph.all_nodes()):
        model = raise_opset(model, LOWERED_OPSET)
    infer_shapes(model)
    insert_casts(model)
    names = Names(model)
    for node in list(model.graph.all_nodes()):
        if (operator := operator_of(node)) and operator.domain in domains:
            with blame(describe(node)):
                lower_node(node, operator, names)
    for domain in domains:
        model.opset_imports.pop(domain, None)
    return model


def lower_node(node: ir.Node, operator: Operator, names: Names) -> None:
    data = operand(node, 0)
    attributes = attributes_of(node)
    types = operator.output_types(attributes, data.dtype)
    if None in types:
        raise InputError(f"the type of its input {data.name!r} is unknown")
    op = Builder(node, names)
    with op.arithmetic():
        results = operator.lowering_rule(op, operator.bind(attributes, node.inputs))

    finals: list[ir.Value] = []
    for dtype, result, output in zip(types, results, node.outputs, strict=False):
        if not output.name:
            continue
        if dtype is not None and dtype != FLOAT32:
            result = op.cast(op.cast(result, dtype), output.dtype or dtype)
        if result in node.inputs or result in finals:
            result = op("Identity", result)
        finals.append(result)

    heir = finals[0].producer()
    substitute(node, finals, op.nodes)
    if heir is not None:
        heir.name = node.name
