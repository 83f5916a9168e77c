"""Finds the logits behind a model's output, so that no loss applies an activation twice."""

import dataclasses
import enum
import warnings

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand
from ortgrad.opset.core.errors import TrainingWarning
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import has_trait, record_of
from ortgrad.opset.core.traits import Trait


class Activation(enum.Enum):
    SOFTMAX = "softmax"
    LOG_SOFTMAX = "log-softmax"
    SIGMOID = "sigmoid"


@dataclasses.dataclass(frozen=True)
class Logits:
    """`value` has the output's shape, with the classes on `axis`.

    `activation` is the one that the model itself applies to give the output. An output above
    `threshold` stands for a probability above one half.
    """

    value: ir.Value
    axis: int
    activation: Activation | None
    threshold: float


def take_logits(model: ir.Model, output: ir.Value, loss: str | None) -> Logits:
    """Returns the logits of an output for "cross_entropy" or "binary_cross_entropy".

    A `loss` of None takes off whichever activation there is. The model may be changed, after which
    the output itself must not be used.
    """
    behind, node = list[ir.Node](), output.producer()
    while node is not None and has_trait(node, Trait.CASTS | Trait.REARRANGES) and node.inputs[0]:
        behind.append(node)
        node = node.inputs[0].producer()
    if node is None or not (made_for := record_of(node).loss):
        return Logits(output, 1, None, 0.0)
    if loss not in (None, made_for):
        message = f"the model ends in {node.op_type}, but {loss} takes its output as logits"
        warnings.warn(message, TrainingWarning, stacklevel=2)
        return Logits(output, 1, None, 0.0)
    value = operand(node, 0)
    if behind:
        behind[-1].replace_input_with(0, value)
        value = output
    if node.op_type == "Sigmoid":
        return Logits(value, 1, Activation.SIGMOID, 0.5)
    axis = _class_axis(node, behind[::-1], len(shape_of(output) or ()))
    activation = Activation.SOFTMAX if node.op_type == "Softmax" else Activation.LOG_SOFTMAX
    return Logits(value, axis, activation, 0.0)


def _class_axis(softmax: ir.Node, behind: list[ir.Node], rank: int) -> int:
    """Where the Softmax's axis is after the nodes behind it, or 1 if a Reshape hides that."""
    axis = softmax.attributes.get_int("axis", -1) or 0
    for node in behind:
        before, after = (shape_of(v) or () for v in (node.inputs[0], node.outputs[0]) if v)
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm") or range(len(before))[::-1]
            axis = next((i for i, old in enumerate(order) if old == axis % len(order)), 1)
        elif has_trait(node, Trait.RESHAPES) and node.op_type != "Identity":
            is_last = bool(before) and axis in (-1, len(before) - 1)
            axis = -1 if is_last and before[-1:] == after[-1:] else 1
    return axis % max(rank, 1)
