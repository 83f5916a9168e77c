"""Moves pooling and linear Resize onto our operators."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.mapping.rule import Declined, Source, decline_if
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.errors import InputError
from ortgrad.opset.internal.linear import LINEAR_INTERP
from ortgrad.opset.internal.pool import POOL
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.operator import Attributes, Operator

_FIRST_OPSET_WITH_COORDINATE_MODES = 11


def _if_accepted(
    op: Emitter, operator: Operator, inputs: Sequence[ir.Value | None], attributes: Attributes
) -> ir.Value:
    decline_if(inputs[0] is None or inputs[0].dtype != FLOAT32, "not float32")
    try:
        operator.infer(attributes, op.editor.known_of(inputs))
    except InputError as error:
        raise Declined(str(error)) from error
    return op.ours(operator, inputs, attributes)[0]


def _pool(op: Emitter, source: Source) -> ir.Value:
    decline_if(any(indices.uses() for indices in source.node.outputs[1:]), "its indices are used")
    attributes = source.pick(*(attribute.name for attribute in POOL.attributes))
    attributes["kind"] = "max" if source.node.op_type == "MaxPool" else "average"
    return _if_accepted(op, POOL, source.node.inputs, attributes)


def _resize(op: Emitter, source: Source) -> ir.Value:
    given, x = source.attributes, source.input(0)
    decline_if(given.get("mode") != "linear", "not linear")
    decline_if(bool(given.get("antialias") or given.get("exclude_outside")), "another filter")
    decline_if(given.get("keep_aspect_ratio_policy", "stretch") != "stretch", "another size")
    if source.opset < _FIRST_OPSET_WITH_COORDINATE_MODES:
        attributes = {"coordinate_transformation_mode": "asymmetric"}
        return _if_accepted(op, LINEAR_INTERP, source.node.inputs, attributes)
    scales, sizes = (
        value if value and op.editor.shape(value) != (0,) else None
        for value in map(source.optional, (2, 3))
    )
    if axes := list(given.get("axes", ())):
        scales, sizes = _for_all_axes(op, x, axes, scales, sizes)
    attributes = source.pick("coordinate_transformation_mode")
    return _if_accepted(op, LINEAR_INTERP, [x, scales, sizes], attributes)


def _for_all_axes(
    op: Emitter, x: ir.Value, axes: list[int], scales: ir.Value | None, sizes: ir.Value | None
) -> tuple[ir.Value | None, ir.Value | None]:
    rank, listed = len(op.editor.shape(x) or ()), scales or sizes
    if listed is None or (scales and sizes) or op.editor.shape(listed) != (len(axes),):
        raise Declined("its lists are unclear")
    decline_if(not all(-rank <= axis < rank for axis in axes), "bad axes")
    places = np.arange(rank)
    places[axes] = rank + np.arange(len(axes))
    others = np.ones(rank, np.float32) if scales else op("Shape", x)
    full = op("Gather", op("Concat", others, listed, axis=0), places)
    return (full, None) if scales else (None, full)


RULES: dict[str, Callable[[Emitter, Source], ir.Value]] = {
    "AveragePool": _pool,
    "MaxPool": _pool,
    "Resize": _resize,
    "Upsample": _resize,
}
