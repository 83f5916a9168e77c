"""Applies the mapping rules to a model. Nodes change in place, so they keep their names."""

import dataclasses

import onnx
import onnx_ir as ir

from ortgrad.graphs.convert.mapping.batch_norm import map_batch_norm
from ortgrad.graphs.convert.mapping.conv import map_conv, map_conv_transpose
from ortgrad.graphs.convert.mapping.resize import map_resize
from ortgrad.graphs.convert.mapping.rule import MappingRule, Replacement, Source
from ortgrad.graphs.ir.onnx_tools import check_attributes, standard_opset
from ortgrad.opset.conv.operators import MATH, MATH_NOTE
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import Declined, InputError, blame, decline_if, require
from ortgrad.opset.core.numerics import DATA_TYPES, type_name
from ortgrad.opset.core.operator import DOMAIN, VERSION
from ortgrad.opset.core.table import attributes_of, check_node, describe

OLDEST_OPSET = 9

RULES: dict[str, MappingRule] = {
    "Conv": map_conv,
    "ConvTranspose": map_conv_transpose,
    "BatchNormalization": map_batch_norm,
    "Resize": map_resize,
    "Upsample": map_resize,
}


@dataclasses.dataclass(frozen=True)
class LeftToOrt:
    name: str
    op_type: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r} is left to ONNX Runtime: {self.reason}"


def map_operators(model: ir.Model, *, for_gradient: bool = False) -> list[LeftToOrt]:
    """Types must have been inferred. They may be inconsistent afterwards, until `insert_casts`."""
    names, left = Names(model), []
    for node in list(model.graph.all_nodes()):
        if node.domain != "" or node.op_type not in RULES:
            continue
        source = Source(attributes_of(node), node.inputs, node, standard_opset(model), for_gradient)
        try:
            with blame(describe(node)):
                decline_if(source.opset < OLDEST_OPSET, f"opset {source.opset} is too old")
                _check_against_schema(source)
                _check_type(source)
                _replace(node, RULES[node.op_type](Builder(node, names), source))
        except Declined as reason:
            left.append(LeftToOrt(node.name or "", node.op_type, str(reason)))
            continue
        check_node(node)
        model.opset_imports[DOMAIN] = VERSION
    return left


def _check_against_schema(source: Source) -> None:
    try:
        schema = onnx.defs.get_schema(source.node.op_type, source.opset)
    except onnx.defs.SchemaError as error:
        raise InputError(f"opset {source.opset} has no such operator") from error
    require(any(value.name for value in source.node.outputs[:1]), "its output is missing")
    check_attributes(source.node, schema, source.opset)


def _check_type(source: Source) -> None:
    data = source.input(0)
    if data.dtype is None:
        raise Declined("the type of its input is unknown")
    decline_if(data.dtype not in DATA_TYPES, f"its input is {type_name(data.dtype)}")


def _replace(node: ir.Node, replacement: Replacement) -> None:
    operator, inputs = replacement.operator, list(replacement.inputs)
    while inputs[-1] is None:
        inputs.pop()
    node.domain, node.op_type, node.version = DOMAIN, operator.name, VERSION
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    attributes = dict(replacement.attributes)
    if MATH_NOTE in node.metadata_props and MATH in operator.attributes:
        attributes[MATH.name] = node.metadata_props.pop(MATH_NOTE)
    for attribute in operator.make_attributes(attributes):
        node.attributes.add(attribute)
