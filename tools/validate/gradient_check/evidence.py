"""Cuts the node with a wrong rule out of its model, with the inputs that it really had."""

import dataclasses

import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import to_proto
from ortgrad.tools.report import Evidence
from ortgrad.tools.validate.gradient_check.node_rules import RuleFault
from ortgrad.tools.validate.replay.evidence import in_type_of, standalone_model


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
    arrays = {value: in_type_of(value, array) for value, array in fault.tensors.items()}
    inputs = {value.name or "": arrays[value] for value in rule.parts}
    expected = {value.name or "": arrays[value] for value in rule.arriving}
    constants = [
        onnx.helper.make_node("Constant", [], [v.name or ""], value=onnx.numpy_helper.from_array(a))
        for v, a in arrays.items()
        if v in node.inputs and v not in rule.parts
    ]
    nodes = [*constants, ir.serde.serialize_node(node)]
    piece = standalone_model(model, nodes, inputs, expected, {})
    return RuleEvidence(to_proto(piece), inputs, expected, {}, None)
