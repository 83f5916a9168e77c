"""The gradient of a clamp is a gate. It moves to where it costs least."""

import functools
import math
from collections.abc import Hashable

import onnx_ir as ir

from ortgrad.graphs.passes.editor import (
    Editor,
    has_one_use,
    is_step,
    operand,
    operands,
    optional,
    set_origins,
)
from ortgrad.graphs.passes.emitter import Emitter, set_attributes
from ortgrad.graphs.passes.fused_forms import fused_form, make_fused
from ortgrad.opset.internal.batch_norm import FUSED_BATCH_NORM_GRAD
from ortgrad.opset.internal.pool import POOL, POOL_GRAD
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.shapes import Known
from ortgrad.opset.table import attributes_of, operator_of

_BOUNDS = {"Greater": "lowest", "Less": "highest"}
_Y_PORT = len(FUSED_BATCH_NORM_GRAD.inputs) - 1


class GateBeforePooling:
    """Only a window's maximum takes a gradient, so the pooled tensor can tell which ones pass."""

    def __init__(self) -> None:
        self._pooled: dict[Hashable, ir.Value] = {}

    def __call__(self, editor: Editor, node: ir.Node) -> None:
        if operator_of(node) is POOL and node.attributes.get_string("kind", "max") == "max":
            self._pooled[operand(node, 0), _window(node)] = node.outputs[0]
        if not _bounds(editor, tests := _tests(editor, node)):
            return
        y, dy, gated = operand(tests[0], 0), operand(node, 1), node.outputs[0]
        spread = dy.producer()
        if not spread or operator_of(spread) is not POOL_GRAD or spread.inputs[1] is not y:
            return
        pooled = self._pooled.get((y, _window(spread)))
        fits = gated.dtype == dy.dtype and editor.same_shape(gated, y) and has_one_use(dy)
        if pooled and fits and not editor.same_shape(pooled, y):
            op = Emitter(editor, node, spread, *tests)
            passes = [op.step(test.op_type, pooled, operand(test, 1)) for test in tests]
            condition = functools.reduce(functools.partial(op.step, "And"), passes)
            small = op.step("Where", condition, operand(spread, 0), 0.0, dtype=dy.dtype)
            editor.replace(node, *op.ours(POOL_GRAD, [small, y], attributes_of(spread)))


def _window(node: ir.Node) -> Hashable:
    return tuple(POOL.bind(attributes_of(node), node.inputs[:1]).attributes.values())


class FuseGates:
    """Into the gradient of the batch norm that reads them."""

    def __init__(self, editor: Editor) -> None:
        self._places = {node: place for place, node in enumerate(editor.graph)}

    def __call__(self, editor: Editor, gate: ir.Node) -> None:
        tests = _tests(editor, gate)
        if not (bounds := _bounds(editor, tests)):
            return
        gated, dy = gate.outputs[0], operand(gate, 1)
        # A step that computes dY can gate it at no cost, while a batch norm reads Y twice.
        source = dy.producer()
        if source and source.domain == STEP and has_one_use(dy):
            return
        y = operand(tests[0], 0)
        users = [use.node for use in gated.uses() if use.node in self._places]
        norm = min(users, key=self._places.__getitem__)
        fits = editor.same_shape(gated, dy, y) and gated.dtype == dy.dtype == y.dtype
        if not fits or fused_form(norm) is not FUSED_BATCH_NORM_GRAD or optional(norm, _Y_PORT):
            return
        if norm.inputs[0] is not gated or gated in norm.inputs[1:]:
            return
        make_fused(norm)
        set_attributes(norm, **bounds)
        set_origins(norm, (norm, gate, *tests))
        editor.set_input(norm, _Y_PORT, y)
        editor.set_input(norm, 0, dy)
        if gated.uses():
            editor.replace(gate, _residual_output(editor, norm, gated))


def _tests(editor: Editor, gate: ir.Node) -> list[ir.Node]:
    """The nodes whose results must all be true. Empty if the node is no gate."""
    if not is_step(gate, "Where") or editor.number(gate.inputs[2]) != 0:
        return []
    condition = operand(gate, 0)
    node = condition.producer()
    parts = operands(node) if node and is_step(node, "And") else [condition]
    tests = [test for part in parts if (test := part.producer())]
    return tests if len(tests) == len(parts) else []


def _bounds(editor: Editor, tests: list[ir.Node]) -> dict[str, float]:
    """Empty unless the tests compare one tensor with the bounds of a clamp."""
    bounds = {}
    for test in tests:
        if not is_step(test, *_BOUNDS):
            return {}
        bound = editor.number(test.inputs[1])
        if bound is None or not math.isfinite(bound) or test.inputs[0] is not tests[0].inputs[0]:
            return {}
        bounds[_BOUNDS[test.op_type]] = bound
    ordered = bounds.get("lowest", -math.inf) <= bounds.get("highest", math.inf)
    return bounds if ordered and len(bounds) == len(tests) else {}


def _residual_output(editor: Editor, norm: ir.Node, gated: ir.Value) -> ir.Value:
    count = len(norm.outputs)
    norm.resize_outputs(len(FUSED_BATCH_NORM_GRAD.outputs))
    for value in norm.outputs[count:]:
        value.name, editor.known[value] = "", Known()
    dz = norm.outputs[-1]
    dz.name, dz.type, editor.known[dz] = gated.name, gated.type, editor.known[gated]
    return dz
