"""Moves reductions, global pooling and Softmax onto Reduce."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant
from ortgrad.graphs.mapping.rule import Declined, Source, decline_if
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.numerics import FLOAT32

_FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13

# The step before the reduction, its kind, and the step after it.
_REDUCTIONS = {
    "GlobalAveragePool": (None, "mean", None),
    "GlobalMaxPool": (None, "max", None),
    "ReduceL1": ("Abs", "sum", None),
    "ReduceL2": ("Mul", "sum", "Sqrt"),
    "ReduceLogSum": (None, "sum", "Log"),
    "ReduceMax": (None, "max", None),
    "ReduceMean": (None, "mean", None),
    "ReduceMin": ("Neg", "max", "Neg"),
    "ReduceSum": (None, "sum", None),
    "ReduceSumSquare": ("Mul", "sum", None),
}


def _rank(op: Emitter, source: Source) -> int:
    shape = op.editor.shape(source.input(0))
    decline_if(source.input(0).dtype != FLOAT32 or not shape, "not a float32 tensor with axes")
    return len(shape or ())


def _checked(axes: Sequence[int], rank: int) -> list[int]:
    decline_if(not axes or not all(-rank <= axis < rank for axis in axes), "bad axes")
    return sorted({axis % rank for axis in axes})


def _axes(source: Source, rank: int) -> Sequence[int]:
    if source.node.op_type.startswith("Global"):
        return range(2, rank)
    axes = list(source.attributes.get("axes", ()))
    if source.optional(1) is not None:
        if (given := constant(source.input(1))) is None:
            raise Declined("its axes are not constant")
        axes = given.ravel().tolist()
    return axes if axes or source.attributes.get("noop_with_empty_axes") else range(rank)


def _reduction(op: Emitter, source: Source) -> ir.Value:
    before, kind, after = _REDUCTIONS[source.node.op_type]
    x, rank = source.input(0), _rank(op, source)
    axes = _checked(_axes(source, rank), rank)
    if before is not None:
        x = op.step(before, x, x) if before == "Mul" else op.step(before, x)
    y = op.reduce(kind, x, axes, int(bool(source.attributes.get("keepdims", 1))))
    return y if after is None else op.step(after, y)


def _softmax(op: Emitter, source: Source) -> ir.Value:
    x, rank = source.input(0), _rank(op, source)
    flattens = source.opset < _FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS
    (axis,) = _checked([source.attributes.get("axis", 1 if flattens else -1)], rank)
    axes = range(axis, rank if flattens else axis + 1)
    shifted = op.step("Sub", x, op.reduce("max", x, axes, 1))
    powers = op.step("Exp", shifted)
    total = op.reduce("sum", powers, axes, 1)
    if source.node.op_type == "Softmax":
        return op.step("Div", powers, total)
    return op.step("Sub", shifted, op.step("Log", total))


RULES: dict[str, Callable[[Emitter, Source], ir.Value]] = {
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
}
