"""Lets a batch norm's gradient compute the norm's output y again, instead of reading it.

Programs:  BatchNormGrad(Pointwise(dy, y, e), x, …) → BatchNormGrad(dy, x, …, B, e, mask=program)
Clamps:    BatchNormGrad(dy, x, …, Y=y, lowest=low) → BatchNormGrad(dy, x, …, B, lowest=low)

The gradient reads x anyway. If only the activation still needs y, it joins the forward, and y is
never stored. The extras e bring in a residual's sum, or the gate of a squeeze-and-excite block.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    discard,
    is_used,
    operand,
    operands,
    optional,
    set_attributes,
    set_input,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.ir.provenance import add_origins
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.fused_forms import add_output, fused_form, make_fused, port_of
from ortgrad.opset.batch_norm.fused import FUSED_BATCH_NORM, FUSED_BATCH_NORM_GRAD
from ortgrad.opset.batch_norm.mask import EXTRAS, MASK
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.activation import ACTIVATION
from ortgrad.opset.pointwise.operators import POINTWISE
from ortgrad.opset.pointwise.program import MOST_STEPS, Program, Step

_Y, _B, _E0 = (port_of(FUSED_BATCH_NORM_GRAD, name) for name in ("Y", "B", EXTRAS[0]))
_Z = port_of(FUSED_BATCH_NORM, "Z")
_CLAMPS = {"lowest": "Max", "highest": "Min"}


class MaskRecomputation(Pass):
    """Matches the gradients of batch norms."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)

    def matches(self, node: ir.Node) -> bool:
        if fused_form(node) is not FUSED_BATCH_NORM_GRAD or MASK.name in node.attributes:
            return False
        source = operand(node, 0).producer()
        return bool(optional(node, _Y) or (source and operator_of(source) is POINTWISE))

    def rewrite(self, node: ir.Node) -> None:
        y, source = optional(node, _Y), operand(node, 0).producer()
        if y is None:
            assert source is not None
            self._take_program(node, source)
        else:
            self._repeat_clamp(node, y)

    def _repeat_clamp(self, node: ir.Node, y: ir.Value) -> None:
        forward = _forward(node)
        if forward is None or y is not forward.outputs[0]:
            raise Declined("Y is more than the norm's clamped output")
        decline_if(_bounds(forward) not in ({}, _bounds(node)), "the norm has other bounds")
        _repeat(node, forward)
        set_input(node, _Y, None)

    def _take_program(self, node: ir.Node, source: ir.Node) -> None:
        masked, program = operand(node, 0), Program.of(attributes_of(source))
        decline_if(not node.attributes.get_int("channels_last"), "it is channels-first")
        decline_if(bool(_bounds(node)), "it has a mask")
        decline_if(program.results != (len(program.steps) - 1,), "the program has other results")
        decline_if(bool(program.reads("Scalar")), "the program reads a scalar")
        decline_if(len(program.steps) > MOST_STEPS - 4, "the program is too long")
        first = min(masked.consumers(), key=lambda user: self._places.get(user, -1))
        decline_if(first is not node or masked in node.inputs[1:], "another reader needs it first")

        forward, tensors = _forward(node), operands(source)
        y = forward.outputs[0] if forward and forward.outputs[0] in tensors else None
        others = [each for each in tensors if each is not y]
        # X stands in for a dY that the program does not read, as after a global average.
        dy = next(
            (each for each in others if self.editor.same_shape(each, masked)), operand(node, 1)
        )
        extras = [each for each in others if each is not dy]
        decline_if(len(extras) > len(EXTRAS), "the program has too many inputs")
        decline_if(any(each.dtype != masked.dtype for each in tensors), "the types differ")
        decline_if(not all(self._is_extra(each, masked) for each in extras), "a shape does not fit")

        places = [[dy, y, *extras].index(each) for each in tensors]
        steps = _renumbered(program, places, _bounds(forward) if forward else {})
        make_fused(node)
        set_attributes(node, mask=steps)
        add_origins(node, [source])
        if forward and y:
            _repeat(node, forward)
        for port, value in (*enumerate(extras, _E0), (0, dy)):
            set_input(node, port, value)
        if is_used(masked):
            self.editor.take_over(add_output(self.editor, node, "dZ", ValueInfo()), masked)
            discard(source)

    def _is_extra(self, value: ir.Value, full: ir.Value) -> bool:
        shape = self.editor.shape(full)
        by_image = shape and (shape[0], *[1] * (len(shape) - 2), shape[-1])
        return bool(shape) and self.editor.shape(value) in (shape, by_image)


def _forward(gradient: ir.Node) -> ir.Node | None:
    """Returns the norm that the gradient belongs to, if at most a clamp follows it in its node."""
    norm = operand(gradient, 3).producer()
    if norm is None or fused_form(norm) is not FUSED_BATCH_NORM:
        return None
    same = (*norm.inputs[:2], *norm.outputs[3:5]) == tuple(gradient.inputs[1:5])
    layouts = {each.attributes.get_int("channels_last", 0) for each in (norm, gradient)}
    plain = optional(norm, _Z) is None and ACTIVATION.name not in norm.attributes
    # A clamp and the rounding can trade places only if the type holds the bounds.
    bounds = np.array(list(_bounds(norm).values()))
    with np.errstate(over="ignore"):
        exact = (bounds.astype((norm.outputs[0].dtype or FLOAT32).numpy()) == bounds).all()
    return norm if same and len(layouts) == 1 and plain and exact else None


def _bounds(node: ir.Node) -> dict[str, float]:
    return {name: value for name, value in attributes_of(node).items() if name in _CLAMPS}


def _repeat(gradient: ir.Node, forward: ir.Node) -> None:
    make_fused(forward)  # Only this form has the bits that the gradient computes.
    set_input(gradient, _B, operand(forward, 2))


def _renumbered(program: Program, places: list[int], bounds: dict[str, float]) -> tuple[int, ...]:
    """Returns the steps with input i as X`places[i]`, and with the forward's clamp on X1."""
    steps, moved = list[Step](), list[int]()
    for step in program.steps:
        if step.op != "Input":
            steps.append(Step(step.op, tuple(moved[each] for each in step.operands), step.literal))
        else:
            steps.append(Step.input(places[step.literal]))
            for name, bound in bounds.items() if places[step.literal] == 1 else ():
                steps += Step.constant(bound), Step(_CLAMPS[name], (len(steps) - 1, len(steps)))
        moved.append(len(steps) - 1)
    return Program(tuple(steps), (len(steps) - 1,), (FLOAT32,)).attributes()["steps"]
