"""Moves activation masks to where they cost least.

The gradient of a Relu or a Clip with the output y is mask(y, dy) = Where(low < y < high, dy, 0).

Hoisting:  mask(y, MaxPoolGrad(dp, y)) → MaxPoolGrad(mask(MaxPool(y), dp), y)
Fusion:    BatchNormGrad(mask(y, dy), …) → BatchNormGrad(dy, …, Y=y, lowest=low, highest=high)
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    discard,
    has_one_use,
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
from ortgrad.graphs.passes.steps import is_step
from ortgrad.opset.batch_norm.fused import FUSED_BATCH_NORM_GRAD
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.shapes import ValueInfo
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pool.operators import POOL, POOL_GRAD

_Y_PORT = port_of(FUSED_BATCH_NORM_GRAD, "Y")


class MaskHoisting(Pass):
    """Only a window's maximum takes a gradient, so the small pooled tensor can give the mask."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._pooled: dict[Hashable, ir.Value] = {}

    def matches(self, node: ir.Node) -> bool:
        if operator_of(node) is POOL and node.attributes.get_string("kind", "max") == "max":
            self._pooled[operand(node, 0), _window(node)] = node.outputs[0]
        source = operand(node, 1).producer() if is_step(node, "Where") else None
        return source is not None and operator_of(source) is POOL_GRAD

    def rewrite(self, node: ir.Node) -> None:
        editor, masked = self.editor, node.outputs[0]
        y, dy, tests, _ = as_mask(editor, node)
        unpool = dy.producer()
        assert unpool is not None
        pooled = self._pooled.get((y, _window(unpool)))
        if pooled is None or unpool.inputs[1] is not y:
            raise Declined("no MaxPool of the activation is at hand")
        decline_if(not has_one_use(dy), "the unmasked gradient has other users")
        fits = masked.dtype == dy.dtype and editor.same_shape(masked, y)
        decline_if(not fits, "the types or shapes may differ")
        decline_if(editor.same_shape(pooled, y), "the pooled tensor is no smaller")
        op = self.editor.builder(node, unpool, *tests)
        passed = [op.step(test.op_type, pooled, operand(test, 1)) for test in tests]
        condition = functools.reduce(functools.partial(op.step, "And"), passed)
        small = op.step("Where", condition, operand(unpool, 0), 0.0, dtype=dy.dtype)
        editor.replace(node, *op.ours(POOL_GRAD, [small, y], attributes_of(unpool)))


def _window(node: ir.Node) -> Hashable:
    return tuple(POOL.bind(attributes_of(node), node.inputs[:1]).attributes.values())


class MaskFusion(Pass):
    """Fuses activation masks into the batch norm gradient that consumes them."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)

    def matches(self, node: ir.Node) -> bool:
        users = node.outputs[0].consumers() if is_step(node, "Where") else ()
        return any(fused_form(user) is FUSED_BATCH_NORM_GRAD for user in users)

    def rewrite(self, node: ir.Node) -> None:
        editor, masked = self.editor, node.outputs[0]
        y, dy, tests, bounds = as_mask(editor, node)
        # A step that computes dY can mask it at no cost, while a batch norm reads Y twice.
        source = dy.producer()
        is_free = source is not None and source.domain == STEP and has_one_use(dy)
        decline_if(is_free, "it fuses with the step before it instead")
        users = [user for user in masked.consumers() if user in self._places]
        norm = min(users, key=self._places.__getitem__)
        decline_if(fused_form(norm) is not FUSED_BATCH_NORM_GRAD, "another node needs it first")
        decline_if(optional(norm, _Y_PORT) is not None, "the batch norm has a mask")
        as_dy = norm.inputs[0] is masked and masked not in norm.inputs[1:]
        decline_if(not as_dy, "the batch norm does not read it as dY alone")
        fits = editor.same_shape(masked, dy, y) and masked.dtype == dy.dtype == y.dtype
        decline_if(not fits, "the types or shapes may differ")
        make_fused(norm)
        set_attributes(norm, **bounds)
        add_origins(norm, (node, *tests))
        set_input(norm, _Y_PORT, y)
        set_input(norm, 0, dy)
        if is_used(masked):
            editor.take_over(add_output(editor, norm, "dZ", ValueInfo()), masked)
            discard(node)


class _Mask(NamedTuple):
    y: ir.Value
    dy: ir.Value
    tests: list[ir.Node]  # The comparisons of y, which must all be true.
    bounds: dict[str, float]


def as_mask(editor: Editor, where: ir.Node) -> _Mask:
    """Reads a Where as an activation mask, or declines."""
    decline_if(editor.number(where.inputs[2]) != 0, "its alternative is not zero")
    condition = operand(where, 0)
    both = condition.producer()
    tests, bounds = [], {}
    for part in operands(both) if both and is_step(both, "And") else [condition]:
        test = part.producer()
        if test is None or not (is_step(test, "Greater") or is_step(test, "Less")):
            raise Declined("its condition is no strict comparison")
        tests.append(test)
        bound = editor.number(test.inputs[1])
        if bound is None or not math.isfinite(bound) or test.inputs[0] is not tests[0].inputs[0]:
            raise Declined("it does not compare one tensor with finite constants")
        bounds["lowest" if test.op_type == "Greater" else "highest"] = bound
    ordered = bounds.get("lowest", -math.inf) <= bounds.get("highest", math.inf)
    decline_if(not ordered or len(bounds) != len(tests), "its bounds are not those of a clamp")
    return _Mask(operand(tests[0], 0), operand(where, 1), tests, bounds)
