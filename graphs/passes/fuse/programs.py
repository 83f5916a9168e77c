"""Writes a group of steps, and perhaps the Reduce that ends it, as one node."""

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operand, operands, optional, remove_dead
from ortgrad.graphs.ir.editor import Editor, EditorBuilder
from ortgrad.graphs.ir.provenance import set_origins
from ortgrad.graphs.passes.steps import SHAPE_PORT
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import is_single
from ortgrad.opset.core.table import attributes_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import OPERATIONS, STEP
from ortgrad.opset.pointwise.operators import POINTWISE, REDUCE, port_inputs
from ortgrad.opset.pointwise.program import MOST_STEPS, ProgramBuilder
from ortgrad.opset.standard.table import STANDARD

# A member adds at most three leaves, its operation and a rounding.
MOST_MEMBERS = MOST_STEPS // 5

ScalarLists = dict[tuple[ir.Value, ...], ir.Value | None]

_ROUNDINGS = {
    each.rounds_to: name for name, each in OPERATIONS.items() if each.rounds_to != FLOAT32
}


def is_scalar(editor: Editor, value: ir.Value, user: ir.Node) -> bool:
    """Whether the value is a number that the host knows, and that adds no axis to the result."""
    shape = editor.shape(value)
    if user.domain != STEP or value not in editor.on_host or not is_single(shape):
        return False
    others = [each for each in operands(user) if each is not value]
    # A program needs a tensor, to have a shape.
    return any(
        len(editor.shape(other) or ()) >= len(shape or ())
        and not (other in editor.on_host and is_single(editor.shape(other)))
        for other in others
    )


def write_program(op: EditorBuilder, members: list[ir.Node], scalar_lists: ScalarLists) -> None:
    """`scalar_lists` holds those that earlier programs made, and that later ones may share."""
    editor, last, writer = op.editor, members[-1], _Writer(op.editor)
    steps = [node for node in members if node.domain == STEP]
    for step in steps:
        writer.add(step)
    inside = set(members)
    outputs = [node.outputs[0] for node in members]
    outputs = [each for each in outputs if any(use.node not in inside for use in each.uses())]
    results = outputs if last.domain == STEP else [operand(last, 0)]
    places = [writer.unrounded[v] if last.domain == STEP else writer.rounded(v) for v in results]
    program = writer.build.finish(places, [value.dtype or FLOAT32 for value in outputs])

    shape = None if last.domain == STEP else optional(last, SHAPE_PORT)
    if (scalars := tuple(writer.scalars)) not in scalar_lists:
        scalar_lists[scalars] = _scalar_list(op, scalars)
    inputs = port_inputs(list(writer.tensors), scalar_lists[scalars], shape)
    operator = POINTWISE if last.domain == STEP else REDUCE
    made = op.ours(operator, inputs, attributes_of(last) | program.attributes(), len(outputs))
    node = made[0].producer()
    assert node is not None
    set_origins(node, members)
    for old, new in zip(outputs, made, strict=True):
        editor.take_over(new, old)
    remove_dead(members, upstream=True)


class _Writer:
    def __init__(self, editor: Editor) -> None:
        self._editor, self.build = editor, ProgramBuilder()
        self.tensors: dict[ir.Value, int] = {}
        self.scalars: dict[ir.Value, int] = {}
        self.unrounded: dict[ir.Value, int] = {}
        self._exact: set[ir.Value] = set()

    def add(self, step: ir.Node) -> None:
        places = [self._read(value, step) for value in operands(step)]
        is_cast = step.op_type == "Cast"
        self.unrounded[step.outputs[0]] = (
            places[0] if is_cast else self.build(step.op_type, *places)
        )
        if step.outputs[0].dtype == FLOAT32:
            return
        chosen = operands(step)[step.op_type == "Where" :]
        copies = is_cast or Trait.SELECTS in STANDARD[step.op_type].traits
        if copies and all(self._fits(value, step) for value in chosen):
            self._exact.add(step.outputs[0])

    def _fits(self, value: ir.Value, user: ir.Node) -> bool:
        return value.dtype == user.outputs[0].dtype or self._editor.number(value) == 0

    def rounded(self, value: ir.Value) -> int:
        """Returns the place of a result, rounded just as if it had been stored."""
        place, rounding = self.unrounded[value], _ROUNDINGS.get(value.dtype or FLOAT32)
        return place if rounding is None or value in self._exact else self.build(rounding, place)

    def _read(self, value: ir.Value, user: ir.Node) -> int:
        if value in self.unrounded:
            return self.rounded(value)
        if not is_scalar(self._editor, value, user):
            return self.build.input(self.tensors.setdefault(value, len(self.tensors)))
        if (number := self._editor.number(value)) is not None:
            return self.build.constant(number)
        return self.build.scalar(self.scalars.setdefault(value, len(self.scalars)))


def _scalar_list(op: EditorBuilder, scalars: tuple[ir.Value, ...]) -> ir.Value | None:
    items = [
        op.reshape(each if each.dtype == FLOAT32 else op("Cast", each, to=int(FLOAT32)), (1,))
        for each in scalars
    ]
    return op("Concat", *items, axis=0) if len(items) > 1 else next(iter(items), None)
