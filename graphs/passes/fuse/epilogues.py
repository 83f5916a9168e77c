"""Epilogue fusion: Min(Max(f(x) + b + z, low), high) → f(x, B=b, Z=z, lowest=low, highest=high).

f is a convolution or a batch norm, b a bias and z a residual. The steps are fused one at a time.
"""

import math

import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    has_one_use,
    is_used,
    operands,
    optional,
    set_attributes,
    set_input,
)
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.fused_forms import fused_form, make_fused, port_index
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.core.shapes import Dim
from ortgrad.opset.core.table import attributes_of
from ortgrad.opset.pointwise.operations import STEP


class EpilogueFusion(Pass):
    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        self._places = Places(editor.graph)

    def matches(self, node: ir.Node) -> bool:
        match node.op_type:
            case "Add" | "Max" | "Min" if node.domain == STEP:
                return any(map(_has_epilogue, operands(node)))
        return False

    def rewrite(self, node: ir.Node) -> None:
        # The later operand is tried first, since the other is ready by then.
        early, late = sorted(operands(node), key=self._places.of)
        reasons = []
        for value, other in ((late, early), (early, late)):
            if (producer := value.producer()) and _has_epilogue(value):
                try:
                    return self._fuse(producer, node, other)
                except Declined as reason:
                    reasons.append(f"{producer.name!r} cannot take it, as {reason}")
        raise Declined("; ".join(reasons))

    def _fuse(self, node: ir.Node, step: ir.Node, other: ir.Value) -> None:
        y, result = node.outputs[0], step.outputs[0]
        decline_if(not has_one_use(y), "its result has other uses")
        decline_if(y.dtype != result.dtype, "the types differ")
        decline_if(not self.editor.same_shape(y, result), "its result may be broadcast")
        if step.op_type == "Add":
            self._add(node, step, other)
        else:
            self._clamp(node, "lowest" if step.op_type == "Max" else "highest", other)
        self.editor.absorb(node, step)

    def _add(self, node: ir.Node, step: ir.Node, other: ir.Value) -> None:
        editor, y, operator = self.editor, node.outputs[0], fused_form(node)
        assert operator is not None
        residual, bias = port_index(operator, "Z"), port_index(operator, "B")
        assert residual is not None and bias is not None
        clamps = "lowest" in node.attributes or "highest" in node.attributes
        decline_if(clamps or optional(node, residual) is not None, "it has a residual or a clamp")
        waits = self._places.of(other) > self._places[node]
        decline_if(waits and any(map(is_used, node.outputs[1:])), "its statistics cannot wait")
        decline_if(editor.strict and y.dtype in NARROW_TYPES, "strict math keeps both roundings")
        if editor.same_shape(y, other) and other.dtype == y.dtype:
            port = residual
        else:
            decline_if(not self._is_bias(node, other), "the addend is no residual and no bias")
            decline_if(optional(node, bias) is not None, "it has a bias")
            decline_if(editor.strict, "strict math keeps both roundings")
            port = bias
        if waits:
            step.prepend(node)
            self._places[node] = self._places[step]
        if port == bias:
            other = self.editor.builder(node).reshape(other, (self._channels(node),))
        make_fused(node)
        set_input(node, port, other)

    def _clamp(self, node: ir.Node, name: str, other: ir.Value) -> None:
        bound = self.editor.number(other)
        if bound is None or not math.isfinite(bound):
            raise Declined("the bound is no finite constant")
        decline_if(name in node.attributes, "it has such a bound")
        bounds = attributes_of(node) | {name: bound}
        crossed = bounds.get("lowest", -math.inf) > bounds.get("highest", math.inf)
        decline_if(crossed, "the bounds would cross")
        make_fused(node)
        set_attributes(node, **{name: bound})

    def _channels(self, node: ir.Node) -> Dim:
        shape = self.editor.shape(node.outputs[0]) or ()
        return shape[_channel_axis(node, len(shape))]

    def _is_bias(self, node: ir.Node, value: ir.Value) -> bool:
        y, given = node.outputs[0], self.editor.shape(value) or ()
        rank, channels = len(self.editor.shape(y) or ()), self._channels(node)
        wanted = tuple(channels if axis == _channel_axis(node, rank) else 1 for axis in range(rank))
        fits = (1,) * (rank - len(given)) + given == wanted
        return fits and channels != 0 and value.dtype in (FLOAT32, y.dtype)


def _has_epilogue(value: ir.Value) -> bool:
    operator = fused_form(value.producer())
    return operator is not None and value.index() == 0 and port_index(operator, "Z") is not None


def _channel_axis(node: ir.Node, rank: int) -> int:
    return rank - 1 if node.attributes.get_int("channels_last") else 1
