"""ONNX's schemas, and its version converter, which is run without the weights."""

import os

import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import initializers, malformed, tensor_array
from ortgrad.graphs.ir.editing import is_used, set_attributes
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.operator import DOMAINS
from ortgrad.opset.core.table import attributes_of, describe, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.schemas import schema_of

# Before it, every initializer had to be listed as an input, though no feed could replace it.
FIRST_MODERN_IR_VERSION = 4

# The converter skips the nodes of this domain, which carry their own in front of their operator.
_HIDDEN = "hidden"
_LARGEST_KEPT = 1024  # Bytes. Sizes, axes and scales are smaller.
_FIRST_OPSET_WITH_BOOLEAN_MASK = 10
_ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def standard_opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def check_attributes(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> None:
    """Each attribute of a standard node must be in its schema, and of the type given there."""
    for name, attribute in node.attributes.items():
        require(name in schema.attributes, f"unknown attribute {name!r} at opset {opset}")
        kind = ir.AttributeType[str(schema.attributes[name].type).rpartition(".")[2]]
        require(attribute.type == kind, f"attribute {name} must be {kind}, not {attribute.type}")


def is_well_formed(node: ir.Node, opset: int) -> bool:
    """Whether a node of ONNX or of ORT has the ports and attributes that its schema asks for."""
    if (schema := schema_of(node.op_type, opset, node.domain)) is None:
        return False
    try:
        check_attributes(node, schema, opset)
    except InputError:
        return False
    ports, optional = schema.inputs, onnx.defs.OpSchema.FormalParameterOption.Optional
    return (
        schema.min_input <= len(node.inputs) <= schema.max_input
        and max(schema.min_output, 1) <= len(node.outputs) <= schema.max_output
        and all(
            name in node.attributes for name, each in schema.attributes.items() if each.required
        )
        and all(
            value is not None or ports[min(index, len(ports) - 1)].option == optional
            for index, value in enumerate(node.inputs)
        )
    )


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """The same model at `version` or later. The argument is used up."""
    if standard_opset(model) >= version:
        return raise_ir_version(model) if model.ir_version < FIRST_MODERN_IR_VERSION else model
    if standard_opset(model) == 0:
        model.opset_imports[""] = version
        return raise_ir_version(model)
    old_resizes = _old_resizes(model)
    if standard_opset(model) < _FIRST_OPSET_WITH_BOOLEAN_MASK:
        for node in model.graph.all_nodes():
            for mask in node.outputs[1:] if node.op_type == "Dropout" else ():
                if not is_used(mask):
                    mask.type = mask.shape = None
    weights = [value.const_value for value in initializers(model)]
    notes = {n.name: n.metadata_props for n in model.graph if n.name and n.metadata_props}
    for node in model.graph.all_nodes():
        if _confuses_converter(node, standard_opset(model)):
            node.domain, node.op_type = _HIDDEN, f"{node.domain}:{node.op_type}"
    model.opset_imports[_HIDDEN] = 1
    try:
        proto = onnx.version_converter.convert_version(_skeleton(model), version)
    except (*_ONNX_ERRORS, onnx.version_converter.ConvertError) as error:
        cause = str(error).strip()
        raise InputError(f"the model cannot be raised to opset {version}: {cause}") from error

    raised = ir.serde.deserialize_model(proto)
    del raised.opset_imports[_HIDDEN]
    raised.metadata_props.update(model.metadata_props)
    for node in raised.graph:
        node.metadata_props.update(notes.get(node.name or "", {}))
    defaults = {value.name: value.const_value for value in _overridable(model)}
    for value in initializers(raised):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights[int(os.fspath(value.const_value.location))]
    for value in raised.graph.inputs:
        if value.name in defaults:
            value.const_value = defaults[value.name]
            raised.graph.register_initializer(value)
    raised.ir_version = model.ir_version
    for value, original in zip(raised.graph.outputs, model.graph.outputs, strict=True):
        value.shape = original.shape  # ONNX's inference is wrong in places.
    for node in raised.graph.all_nodes():
        if node.domain == _HIDDEN:
            node.domain, _, node.op_type = node.op_type.rpartition(":")
        elif node.op_type == "Resize" and node.outputs[0].name in old_resizes:
            set_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return raise_ir_version(raised)


def raise_ir_version(model: ir.Model) -> ir.Model:
    """Raises the IR version to what the opset needs, and to one that takes new initializers."""
    if model.ir_version < FIRST_MODERN_IR_VERSION:
        for graph in model.graphs():
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
    opset = onnx.helper.make_opsetid("", standard_opset(model))
    needed = onnx.helper.find_min_ir_version_for([opset], ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, FIRST_MODERN_IR_VERSION)
    return model


def _confuses_converter(node: ir.Node, opset: int) -> bool:
    """It would check our nodes before they have their Casts, and refuse those that ORT adds."""
    known_to_onnx = onnx.defs.has(node.op_type, opset, node.domain)
    is_orts = not known_to_onnx and schema_of(node.op_type, opset, node.domain) is not None
    return is_orts or node.domain in DOMAINS


def _old_resizes(model: ir.Model) -> set[str | None]:
    """The outputs of resizes whose meaning the version converter would change."""
    if standard_opset(model) > 10:
        return set()
    nodes = [node for node in model.graph.all_nodes() if Trait.RESIZES in record_of(node).traits]
    for node in nodes:
        nearest = attributes_of(node).get("mode", "nearest") == "nearest"
        require(
            node.op_type == "Upsample" or not nearest,
            f"{describe(node)}: no later opset rounds as it does; export the model at opset 13",
        )
    return {node.outputs[0].name for node in nodes}


def _overridable(model: ir.Model) -> list[ir.Value]:
    """The initializers that a feed may replace."""
    inputs = model.graph.inputs if model.ir_version >= FIRST_MODERN_IR_VERSION else ()
    return [value for value in inputs if value.is_initializer()]


def _skeleton(model: ir.Model) -> onnx.ModelProto:
    """A proto in which large initializers have a type and shape, but no data.

    Each gives its number as its location, because sibling subgraphs may share every name.
    Overridable ones are left out: ONNX would infer shapes from values that a feed can change.
    """
    originals = {value: value.const_value for value in initializers(model)}
    try:
        for number, (value, tensor) in enumerate(originals.items()):
            if tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.nbytes > _LARGEST_KEPT:
                shape = ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    str(number), None, None, tensor.dtype, shape=shape, name=value.name or ""
                )
            else:
                value.const_value = ir.Tensor(tensor_array(tensor), tensor.dtype)
        proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise malformed(error) from error
    finally:
        for value, tensor in originals.items():
            value.const_value = tensor
    overridable = {value.name for value in _overridable(model)}
    for index in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[index].name in overridable:
            del proto.graph.initializer[index]
    return proto
