"""Writes the graph that a CPU session runs, in a form that any ORT can load.

Each of our nodes calls a model-local function that holds its lowering. ORT runs our kernel if a
library has registered one for the node's domain, and otherwise inlines the body.
"""

import onnx_ir as ir

from ortgrad.graphs.convert.lower import LOWERED_OPSET, lower_node
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import is_constant, optional
from ortgrad.graphs.ir.onnx_tools import raise_opset, standard_opset
from ortgrad.graphs.ir.provenance import origins
from ortgrad.graphs.passes.pipeline import optimize
from ortgrad.graphs.passes.select.selection import has_work_for_us
from ortgrad.graphs.quantization.exact import with_exact_kernels
from ortgrad.graphs.runtime.miscompiles import hide_from_optimizers
from ortgrad.opset.conv.operators import MATH_NOTE
from ortgrad.opset.core.builder import Names
from ortgrad.opset.core.errors import blame
from ortgrad.opset.core.operator import DOMAINS, INTERNAL_DOMAIN, VERSION, Operator
from ortgrad.opset.core.revision import REVISION_DOMAIN
from ortgrad.opset.core.shapes import Dim, element_count, shape_of
from ortgrad.opset.core.table import describe, has_trait, operator_of, parameter_roles
from ortgrad.opset.core.traits import Trait

_FIRST_IR_WITH_OVERLOADS = 10

# For each node's name, the names of its parameters, by role and number of elements.
_Parameters = dict[str, dict[tuple[str, Dim], str]]
_FOLDED_ROLES = {"shift": "bias"}


def optimized_file(model: ir.Model, *, training: bool = False) -> ir.Model:
    """Returns a converted model as it is saved after the passes. The argument is used up."""
    has_ours = any(map(operator_of, model.graph.all_nodes()))
    if not (training or has_ours or has_work_for_us(model.graph)):
        return hide_from_optimizers(model)
    if standard_opset(model) < LOWERED_OPSET:  # A body must share the model's opset.
        model = raise_opset(model, LOWERED_OPSET)
        infer_shapes(model)
    parameters = {
        node.name or "": {key: value.name or "" for key, value in _parameters(node)}
        for node in model.graph
    }
    model = with_exact_kernels(optimize(model, gpu=False, training=training))
    _inherit_names(model, parameters)
    _attach_bodies(model)
    return hide_from_optimizers(model)


def _parameters(node: ir.Node) -> list[tuple[tuple[str, Dim], ir.Value]]:
    return [
        ((_FOLDED_ROLES.get(role, role), element_count(shape)), value)
        for port, role in parameter_roles(node).items()
        if (value := optional(node, port)) is not None and (shape := shape_of(value)) is not None
    ]


def _inherit_names(model: ir.Model, originals: _Parameters) -> None:
    """Names each rewritten weight, such as a folded filter, after the one that it replaced."""
    names = Names(model)
    settled = {name for known in originals.values() for name in known.values()}
    settled.update(value.name or "" for value in model.graph.outputs)
    for node in model.graph:
        for key, value in _parameters(node):
            for origin in origins(node) if is_constant(value) else ():
                name = originals.get(origin, {}).get(key)
                if name and value.name not in settled and names.fresh(name) == name:
                    value.name = name


def _attach_bodies(model: ir.Model) -> None:
    """Nodes whose lowerings are equal share one function."""
    overloads: dict[bytes, str] = {}
    for node in model.graph.all_nodes():
        if (operator := operator_of(node)) is None:
            continue
        # A function has no optional outputs, so the call lists only those up to the last used.
        node.resize_outputs(max(i for i, value in enumerate(node.outputs) if value.name) + 1)
        with blame(describe(node)):
            function = _function(node, operator, standard_opset(model))
        text = ir.serde.serialize_function(function).SerializeToString()
        function.overload = overloads.setdefault(text, str(len(overloads)))
        model.functions.setdefault(function.identifier(), function)
        node.domain, _, node.overload = function.identifier()
    for domain in DOMAINS:
        model.opset_imports.pop(domain, None)
    model.opset_imports.update((each.domain, VERSION) for each in model.functions.values())
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def _function(node: ir.Node, operator: Operator, opset: int) -> ir.Function:
    """Returns a node's lowering, for its attributes and for the types and shapes of its inputs."""
    ports = zip(operator.inputs, node.inputs, strict=False)
    inputs = [_like(port.name, value) for port, value in ports]
    outputs = [
        _like(f"{port.name}/out", value)
        for port, value in zip(operator.outputs, node.outputs, strict=False)
    ]
    given = [formal if value else None for formal, value in zip(inputs, node.inputs, strict=True)]
    attributes = list(node.attributes.values())
    call = ir.Node(node.domain, node.op_type, given, attributes, outputs=outputs, name=node.op_type)
    graph = ir.Graph(inputs, outputs, nodes=[call], opset_imports={"": opset})
    lower_node(call, operator, Names(ir.Model(graph, ir_version=_FIRST_IR_WITH_OVERLOADS)))

    for inner in graph:
        if "math" in node.attributes and has_trait(inner, Trait.CONTRACTS):
            inner.metadata_props[MATH_NOTE] = node.attributes["math"].as_string()
    for value in (*inputs, *(value for inner in graph for value in inner.outputs)):
        value.type = value.shape = None
    domain = REVISION_DOMAIN if node.domain == INTERNAL_DOMAIN else node.domain
    declared = [ir.Attr(each.name, each.type, None) for each in attributes]
    return ir.Function(domain, node.op_type, graph=graph, attributes=declared)


def _like(name: str, value: ir.Value | None) -> ir.Value:
    if value is None or value.dtype is None:
        return ir.Value(name=name)
    return ir.Value(name=name, type=ir.TensorType(value.dtype), shape=value.shape)
