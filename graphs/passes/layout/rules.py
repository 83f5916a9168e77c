"""Says how each kind of node would change if its data were channels-last."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant, is_standard, operand, optional
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.steps import SHAPE_PORT
from ortgrad.opset.core.operator import Operator, Role
from ortgrad.opset.core.shapes import is_single, to_first, to_last
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pointwise.operators import POINTWISE, REDUCE

_RANKS = range(3, 6)
_PER_AXIS_PORTS = ("x_shape", "scales", "sizes")


@dataclasses.dataclass(frozen=True)
class Change:
    # The ports that hold data. An input of a lower rank is one that broadcasts.
    inputs: Sequence[int]
    outputs: Sequence[int]
    # The inputs that hold one or two items for each axis.
    lists: Sequence[int] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    constants: Mapping[int, list[int]] = dataclasses.field(default_factory=dict)
    # Whether the node itself is faster for it.
    gains: bool = False


def data_rank(editor: Editor, node: ir.Node) -> int:
    """Returns the rank of the widest tensor that the node could hold in either layout."""
    wider_first = operator_of(node) not in (None, POINTWISE) or node.op_type == "Shape"
    return len(editor.shape(operand(node, 0) if wider_first else node.outputs[0]) or ())


def change_of(editor: Editor, node: ir.Node) -> Change | None:
    operator = operator_of(node)
    standard = is_standard(node, "Shape") or has_trait(node, Trait.KEEPS_AXES)
    if not (operator or standard or node.domain == STEP):
        return None
    if (rank := data_rank(editor, node)) not in _RANKS:
        return None
    if node.domain == STEP or operator is POINTWISE:
        change: Change | None = Change(_tensors(editor, node), range(len(node.outputs)))
    elif operator is REDUCE:
        change = _reduce(editor, node, rank)
    elif operator:
        change = _ours(node, operator)
    else:
        change = _standard(editor, node, rank)
    return change if change and _is_clear(editor, node, change, rank) else None


def _is_clear(editor: Editor, node: ir.Node, change: Change, rank: int) -> bool:
    data = [*(operand(node, i) for i in change.inputs), *(node.outputs[i] for i in change.outputs)]
    lengths = {editor.shape(operand(node, index)) for index in change.lists}
    wanted = 2 * rank if node.op_type == "Pad" else rank
    ranked = all((shape := editor.shape(v)) is not None and len(shape) <= rank for v in data)
    return ranked and lengths <= {(wanted,)}


def _tensors(editor: Editor, node: ir.Node) -> list[int]:
    ports = node.inputs[: SHAPE_PORT - 1]
    return [i for i, value in enumerate(ports) if value and not is_single(editor.shape(value))]


def _moved(axes: Sequence[int], rank: int) -> list[int] | None:
    valid = all(-rank <= axis < rank for axis in axes)
    return [to_first(rank)[axis] for axis in axes] if valid else None


def _ours(node: ir.Node, operator: Operator) -> Change | None:
    """Returns the change for an operator that is told its layout, or treats all axes alike."""
    has_layout = any(attribute.name == "channels_last" for attribute in operator.attributes)
    is_free = has_layout or Trait.RESIZES in operator.traits
    if not is_free or node.attributes.get_int("channels_last"):
        return None
    given = [(i, port) for i, port in enumerate(operator.inputs) if optional(node, i)]
    made = enumerate(operator.outputs[: len(node.outputs)])
    return Change(
        [index for index, port in given if port.role is Role.DATA],
        [index for index, port in made if port.role is Role.DATA and node.outputs[index].name],
        [index for index, port in given if port.name in _PER_AXIS_PORTS],
        {"channels_last": 1} if has_layout else {},
        gains=has_layout,
    )


def _reduce(editor: Editor, node: ir.Node, rank: int) -> Change | None:
    attributes, inputs = attributes_of(node), _tensors(editor, node)
    if optional(node, SHAPE_PORT):
        return Change(inputs, [0], [SHAPE_PORT])
    axes = sorted(_moved(attributes.get("axes") or range(rank), rank) or ())
    keeps = attributes.get("keepdims", 1)
    rest = [axis for place, axis in enumerate(to_last(rank)) if place not in axes]
    if not axes or (not keeps and rest != sorted(rest)):
        return None
    return Change(inputs, [0] if keeps else [], attributes={"axes": axes})


def _along_axis(editor: Editor, node: ir.Node, rank: int) -> Change | None:
    axes = _moved([attributes_of(node).get("axis", 0)], rank)
    inputs = range(len(node.inputs) if node.op_type == "Concat" else 1)
    if not axes or any(len(editor.shape(operand(node, i)) or ()) != rank for i in inputs):
        return None
    return Change(inputs, range(len(node.outputs)), attributes={"axis": axes[0]})


def _with_axes_input(node: ir.Node, rank: int, default: Sequence[int] | None) -> Change | None:
    """Slice and Pad both name their axes in input 3."""
    given = constant(optional(node, 3))
    axes = given.ravel().tolist() if given is not None else None if optional(node, 3) else default
    moved = axes and _moved(axes, rank)
    return Change([0], [0], constants={3: list(moved)}) if moved else None


def _slice(editor: Editor, node: ir.Node, rank: int) -> Change | None:
    attributes = attributes_of(node)
    if "starts" in attributes:
        axes = _moved(attributes.get("axes") or range(len(attributes["starts"])), rank)
        return Change([0], [0], attributes={"axes": axes}) if axes else None
    count, *_ = editor.shape(operand(node, 1)) or (None,)
    if operand(node, 1).dtype != ir.DataType.INT64:
        return None
    return _with_axes_input(node, rank, range(count) if isinstance(count, int) else None)


def _pad(node: ir.Node, rank: int) -> Change | None:
    pads = attributes_of(node).get("pads")
    if pads is not None:
        order = [half + axis for half in (0, rank) for axis in to_last(rank)]
        fits = len(pads) == len(order)
        return Change([0], [0], attributes={"pads": [pads[i] for i in order]}) if fits else None
    return _with_axes_input(node, rank, None) if optional(node, 3) else Change([0], [0], [1])


def _standard(editor: Editor, node: ir.Node, rank: int) -> Change | None:
    match node.op_type:
        case "Concat" | "Split":
            return _along_axis(editor, node, rank)
        case "Expand" | "Tile":
            return Change([0], [0], [1])
        case "Pad":
            return _pad(node, rank)
        case "Shape":
            return Change([0], [])
        case "Slice":
            return _slice(editor, node, rank)
    return None
