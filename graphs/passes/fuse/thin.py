"""Convolutions with so few filters that a copy of their input costs a good share of their time.

Those read the parts of a Concat, or the source of an upsampling, in place of the tensor made of
them. The filter is rearranged to suit, which is cheap because it is small.
"""

import dataclasses

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, has_one_use, operand
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.graphs.passes.fused_forms import fused_form
from ortgrad.opset.conv_problem import SAME_MODES, ConvProblem
from ortgrad.opset.internal.conv import FUSED_CONV_DGRAD, FUSED_CONV_FPROP, FUSED_CONV_WGRAD
from ortgrad.opset.operator import Attributes, Operator
from ortgrad.opset.shapes import Known, Shape
from ortgrad.opset.table import attributes_of

_MOST_FILTERS = 64
_FIRST_OPSET_WITH_PADS_INPUT = 11
_X_PORTS = {FUSED_CONV_FPROP.name: 0, FUSED_CONV_WGRAD.name: 1}


@dataclasses.dataclass(frozen=True)
class Thin:
    node: ir.Node
    operator: Operator
    attributes: Attributes
    problem: ConvProblem
    w_shape: tuple[int, ...]

    @property
    def is_forward(self) -> bool:
        return self.operator is FUSED_CONV_FPROP


def readers(editor: Editor, value: ir.Value) -> list[Thin]:
    """Empty unless the tensor's elements serve only as the X of thin convolutions."""
    found = []
    for node, index in value.uses():
        if (node.domain, node.op_type) == ("", "Shape") and not node.attributes:
            continue
        conv = _as_thin(editor, node)
        if conv is None or _X_PORTS.get(conv.operator.name) != index:
            return []
        found.append(conv)
    return found


def writer(editor: Editor, value: ir.Value) -> Thin | None:
    """The thin data gradient whose result this is, if that has no other use."""
    node = value.producer()
    conv = _as_thin(editor, node) if node and has_one_use(value) else None
    plain = conv and conv.operator is FUSED_CONV_DGRAD and not any(conv.node.inputs[3:])
    return conv if plain else None


def size_list(op: Emitter, sizes: ir.Value, offsets: list[int], result: Shape | None) -> ir.Value:
    """`sizes + offsets`, which is known to spell `result`."""
    total = op("Add", sizes, offsets)
    if total.producer() is not None:
        op.editor.known[total] = Known(ir.DataType.INT64, (len(offsets),), result)
    return total


def _as_thin(editor: Editor, node: ir.Node) -> Thin | None:
    operator = fused_form(node)
    if editor.strict or editor.opset < _FIRST_OPSET_WITH_PADS_INPUT or operator is None:
        return None
    if not operator.name.startswith("FusedConv"):
        return None
    w = editor.shape(node.outputs[0] if operator is FUSED_CONV_WGRAD else operand(node, 1)) or ()
    w_shape = tuple(size for size in w if isinstance(size, int) and size > 0)
    if not w or w_shape != w or w_shape[0] > _MOST_FILTERS:
        return None
    attributes = attributes_of(node)
    problem = ConvProblem.of(operator.bind(attributes, node.inputs).attributes, len(w) - 2)
    unusual = problem.channels_last or problem.filter_channels_last or problem.groups > 1
    if unusual or attributes.get("auto_pad") in SAME_MODES:
        return None
    return Thin(node, operator, attributes, problem, w_shape)
