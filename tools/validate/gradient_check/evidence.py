"""Cuts the node with a wrong rule out of its model, with the inputs that it really had."""

import dataclasses

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.casts import insert_casts
from ortgrad.graphs.evaluate import declare
from ortgrad.graphs.files import to_proto
from ortgrad.opset.numerics import Array, is_float
from ortgrad.tools.report import Evidence
from ortgrad.tools.validate.gradient_check.node_rules import RuleFault


@dataclasses.dataclass(frozen=True, eq=False)
class RuleEvidence(Evidence):
    """The reproducer of a wrong gradient rule.

    It fails again under `validate(backward=True)`, in any process that registers the same rule.
    """


def rule_evidence(model: ir.Model, fault: RuleFault) -> RuleEvidence:
    """Builds a model of the faulty node alone.

    The model has no initializer, so that `backward` differentiates it with respect to its inputs.
    """
    node, rule = fault.rule.node, fault.rule
    arrays = {value: _typed(value, array) for value, array in fault.tensors.items()}
    inputs = {value.name or "": arrays[value] for value in rule.parts}
    expected = {value.name or "": arrays[value] for value in rule.arriving}
    constants = [
        onnx.helper.make_node("Constant", [], [v.name or ""], value=onnx.numpy_helper.from_array(a))
        for v, a in arrays.items()
        if v in node.inputs and v not in rule.parts
    ]
    graph = onnx.helper.make_graph(
        [*constants, ir.serde.serialize_node(node)],
        "repro",
        [declare(name, array) for name, array in inputs.items()],
        [declare(name, array) for name, array in expected.items()],
    )
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    proto = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    piece = ir.from_proto(proto)
    insert_casts(piece)
    return RuleEvidence(to_proto(piece), inputs, expected, {}, None)


def _typed(value: ir.Value, array: Array) -> Array:
    if not is_float(array.dtype):
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32 if value.dtype is None else value.dtype.numpy())
