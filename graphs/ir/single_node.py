"""Builds a model of one of our nodes, with inputs and outputs named after the operator's ports."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.operator import VERSION, Attributes, Operator
from ortgrad.opset.core.shapes import ValueInfo, declarable

STANDARD_OPSET = 21
IR_VERSION = 10


def single_node_model(
    operator: Operator,
    attributes: Attributes,
    inputs: Sequence[ValueInfo | None],
    outputs: Collection[str] | None = None,
) -> ir.Model:
    """Returns a model of one node. `outputs` names the wanted ports, and None means all."""
    given = [
        None if known is None else _value(port.name, known)
        for port, known in zip(operator.inputs, inputs, strict=False)
    ]
    results = [
        _value(port.name if outputs is None or port.name in outputs else "", known)
        for port, known in zip(operator.outputs, operator.infer(attributes, inputs), strict=False)
    ]
    node = ir.Node(
        operator.domain,
        operator.name,
        given,
        operator.make_attributes(attributes),
        outputs=results,
        name=operator.name,
    )
    graph = ir.Graph(
        [value for value in given if value is not None],
        [value for value in results if value.name],
        nodes=[node],
        opset_imports={"": STANDARD_OPSET, operator.domain: VERSION},
        name=operator.name,
    )
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="ortgrad")


def by_port(operator: Operator, inputs: Sequence[Array | None]) -> dict[str, Array]:
    """Returns the feeds for such a model: the given inputs, keyed by their ports' names."""
    ports = zip(operator.inputs, inputs, strict=False)
    return {port.name: array for port, array in ports if array is not None}


def _value(name: str, known: ValueInfo) -> ir.Value:
    return ir.val(
        name, known.dtype, None if known.shape is None else ir.Shape(declarable(known.shape))
    )
