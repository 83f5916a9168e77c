"""Finds thin convolutions, whose filters are so few that a copy of X is much of their cost.

Those read the parts of a Concat, or the source of an upsampling, in place of the tensor made of
them. The filter is rearranged to suit, which is cheap because it is small.
"""

import dataclasses

import onnx_ir as ir

from ortgrad.graphs.ir.editing import has_one_use, is_standard, operand
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.fused_forms import fused_form
from ortgrad.opset.conv.fused import FUSED_CONV_DGRAD, FUSED_CONV_FPROP, FUSED_CONV_WGRAD
from ortgrad.opset.conv.problem import SAME_MODES, ConvProblem
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.operator import Attributes, Operator
from ortgrad.opset.core.table import attributes_of, describe, has_trait
from ortgrad.opset.core.traits import Trait

_MOST_FILTERS = 64
_FIRST_OPSET_WITH_PADS_INPUT = 11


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


def is_convolution(node: ir.Node | None) -> bool:
    return node is not None and node.domain != "" and has_trait(node, Trait.CONTRACTS)


def readers(editor: Editor, value: ir.Value) -> list[Thin]:
    """Returns the users of a tensor. Declines unless it serves only as their X."""
    found = []
    for node, index in value.uses():
        if is_standard(node, "Shape") and not node.attributes:
            continue
        decline_if(not is_convolution(node), f"{describe(node)} needs the whole tensor")
        found.append(conv := _as_thin(editor, node))
        reads_x = conv.operator.inputs[index].name == "X"
        decline_if(not reads_x, f"{describe(node)} does not read it as X")
    return found


def writer(editor: Editor, value: ir.Value) -> Thin:
    """Returns the data gradient that makes a tensor. Declines if the tensor has a second use."""
    node = value.producer()
    if node is None or fused_form(node) is not FUSED_CONV_DGRAD or any(node.inputs[3:]):
        raise Declined("its input is not a plain data gradient")
    decline_if(not has_one_use(value), "its input has other users")
    return _as_thin(editor, node)


def _as_thin(editor: Editor, node: ir.Node) -> Thin:
    operator = fused_form(node)
    assert operator is not None
    decline_if(editor.strict, "strict math forbids a new rounding")
    decline_if(editor.opset < _FIRST_OPSET_WITH_PADS_INPUT, f"opset {editor.opset} is too old")
    w = editor.shape(node.outputs[0] if operator is FUSED_CONV_WGRAD else operand(node, 1)) or ()
    w_shape = tuple(size for size in w if isinstance(size, int) and size > 0)
    decline_if(not w or w_shape != w, f"the filter of {node.name!r} has no fixed shape")
    decline_if(w_shape[0] > _MOST_FILTERS, f"{node.name!r} has over {_MOST_FILTERS} filters")
    attributes = attributes_of(node)
    problem = ConvProblem.of(operator.bind(attributes, node.inputs).attributes, len(w) - 2)
    unusual = problem.channels_last or problem.filter_channels_last or problem.groups > 1
    decline_if(unusual, f"{node.name!r} is grouped or channels-last")
    decline_if(attributes.get("auto_pad") in SAME_MODES, f"{node.name!r} has no fixed padding")
    return Thin(node, operator, attributes, problem, w_shape)
