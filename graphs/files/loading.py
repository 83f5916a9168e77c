"""Brings any model into the one state that the passes expect."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgrad.graphs.files.models import ModelSource, malformed, read_model
from ortgrad.graphs.files.optimized import detach_bodies, drop_revision_imports
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.onnx_tools import FIRST_MODERN_IR_VERSION, raise_ir_version
from ortgrad.graphs.ir.unfusing import tidy_bodies
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import DOMAIN, DOMAINS, VERSION
from ortgrad.opset.core.schema import register_schemas
from ortgrad.opset.core.table import check_node, describe


def load_model(source: ModelSource | ir.Model, *, keep_fused: bool = False) -> ir.Model:
    """Inlines functions, sorts and names the nodes, checks ours, and infers types and shapes.

    The fused nodes of an optimized file give way to their bodies. With `keep_fused` they stay, if
    they are of this revision. An `ir.Model` is used up.
    """
    model = source if isinstance(source, ir.Model) else read_model(source)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    unfused = bool(model.functions) and detach_bodies(model, keep_fused=keep_fused)
    try:
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
    except (RuntimeError, ValueError, ir.passes.InvariantError) as error:
        raise malformed(error) from error

    drop_revision_imports(model)
    _check_our_version(model)
    if model.ir_version < FIRST_MODERN_IR_VERSION:
        raise_ir_version(model)
    names = Names(model)
    for graph in model.graphs():
        seen: set[str | None] = set()
        _check_names_are_text(graph)
        _check_types_are_named(graph)
        for node in graph:
            if not node.name or node.name in seen:
                node.name = names.fresh(node.name or node.op_type)
            seen.add(node.name)
            _check_inputs_exist(node)
            if node.domain in DOMAINS:
                model.opset_imports[node.domain] = VERSION
                check_node(node)
    register_schemas()
    infer_shapes(model, check_types=True)
    if unfused:
        tidy_bodies(model)
        infer_shapes(model)
    return model


def _check_our_version(model: ir.Model) -> None:
    """ORT imports every domain that it knows into the files that it saves, at version 1000."""
    for domain in set(DOMAINS) - {node.domain for node in model.graph.all_nodes()}:
        model.opset_imports.pop(domain, None)
    version = model.opset_imports.get(DOMAIN, VERSION)
    require(version == VERSION, f"the model needs {DOMAIN} version {version}; this is {VERSION}")


def _check_inputs_exist(node: ir.Node) -> None:
    for value in node.inputs:
        if value is not None and value.producer() is None:
            defined = value.is_graph_input() or value.is_initializer()
            require(defined, f"{describe(node)}: nothing produces its input {value.name!r}")


def _check_names_are_text(graph: ir.Graph) -> None:
    """Protobuf hands over a name that is not valid UTF-8 as bytes."""
    outputs = (value for node in graph for value in node.outputs)
    for each in (*graph.inputs, *graph.initializers.values(), *graph, *outputs):
        name: object = each.name
        require(not isinstance(name, bytes), f"the name {name!r} is not valid UTF-8")


def _check_types_are_named(graph: ir.Graph) -> None:
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        require(value.dtype != ir.DataType.UNDEFINED, f"the type of {value.name!r} is UNDEFINED")
