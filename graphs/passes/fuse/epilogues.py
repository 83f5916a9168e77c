"""Fuses a bias, a residual sum and a clamp into the convolution or batch norm in front of them."""

import math

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, has_one_use, is_step, operands, optional
from ortgrad.graphs.passes.emitter import Emitter, set_attributes
from ortgrad.graphs.passes.fused_forms import fused_form, make_fused, port_index
from ortgrad.opset.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.shapes import Dim
from ortgrad.opset.table import attributes_of

_BOUNDS = {"Max": "lowest", "Min": "highest"}


class FuseEpilogues:
    def __init__(self, editor: Editor) -> None:
        self._places = {node: place for place, node in enumerate(editor.graph)}

    def __call__(self, editor: Editor, step: ir.Node) -> None:
        if not is_step(step, "Add", *_BOUNDS):
            return
        # The later operand is tried first, since the other is ready by then.
        early, late = sorted(operands(step), key=self._place)
        for value, other in ((late, early), (early, late)):
            producer = value.producer()
            if producer is None or not _has_epilogue(editor, value, step):
                continue
            if step.op_type in _BOUNDS:
                fused = _clamp(editor, producer, step, other)
            else:
                fused = self._add(editor, producer, step, other)
            if fused:
                editor.absorb(producer, step)
                return

    def _place(self, value: ir.Value) -> int:
        producer = value.producer()
        return -1 if producer is None else self._places[producer]

    def _add(self, editor: Editor, node: ir.Node, step: ir.Node, other: ir.Value) -> bool:
        y, operator = node.outputs[0], fused_form(node)
        assert operator is not None
        residual, bias = port_index(operator, "Z"), port_index(operator, "B")
        assert residual is not None and bias is not None
        closed = optional(node, residual) or any(
            name in node.attributes for name in _BOUNDS.values()
        )
        waits = self._place(other) > self._places[node]
        if closed or (waits and any(value.uses() for value in node.outputs[1:])):
            return False
        if editor.strict and y.dtype in NARROW_TYPES:  # The sum would be rounded once, not twice.
            return False
        if editor.same_shape(y, other) and other.dtype == y.dtype:
            port = residual
        elif optional(node, bias) is None and not editor.strict and _is_bias(editor, node, other):
            port = bias
        else:
            return False
        if waits:
            step.prepend(node)
            self._places[node] = self._places[step]
        if port == bias:
            other = Emitter(editor, node).reshape(other, (_channels(editor, node),))
        make_fused(node)
        editor.set_input(node, port, other)
        return True


def _has_epilogue(editor: Editor, value: ir.Value, step: ir.Node) -> bool:
    operator, result = fused_form(value.producer()), step.outputs[0]
    return (
        operator is not None
        and port_index(operator, "Z") is not None
        and value.index() == 0
        and has_one_use(value)
        and value.dtype == result.dtype
        and editor.same_shape(value, result)
    )


def _clamp(editor: Editor, node: ir.Node, step: ir.Node, other: ir.Value) -> bool:
    name, bound = _BOUNDS[step.op_type], editor.number(other)
    if bound is None or not math.isfinite(bound) or name in node.attributes:
        return False
    bounds = attributes_of(node) | {name: bound}
    if bounds.get("lowest", -math.inf) > bounds.get("highest", math.inf):
        return False
    make_fused(node)
    set_attributes(node, **{name: bound})
    return True


def _channel_axis(node: ir.Node, rank: int) -> int:
    return rank - 1 if node.attributes.get_int("channels_last") else 1


def _channels(editor: Editor, node: ir.Node) -> Dim:
    shape = editor.shape(node.outputs[0]) or ()
    return shape[_channel_axis(node, len(shape))]


def _is_bias(editor: Editor, node: ir.Node, value: ir.Value) -> bool:
    y, given = node.outputs[0], editor.shape(value) or ()
    rank, channels = len(editor.shape(y) or ()), _channels(editor, node)
    wanted = tuple(channels if axis == _channel_axis(node, rank) else 1 for axis in range(rank))
    fits = (1,) * (rank - len(given)) + given == wanted
    return fits and channels != 0 and value.dtype in (FLOAT32, y.dtype)
