"""Nearest Resize and Upsample become NearestInterp."""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.convert.mapping.rule import Replacement, Source
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.resize.nearest import NEAREST_INTERP
from ortgrad.opset.resize.nearest_index import COORDINATE_MODES

_FIRST_OPSET_WITH_COORDINATE_MODES = 11


def map_resize(op: Builder, source: Source) -> Replacement:
    mode = source.attributes.get("mode", "nearest")
    decline_if(mode != "nearest", f"its mode is {mode}, not nearest")
    if source.node.op_type == "Upsample" or source.opset < _FIRST_OPSET_WITH_COORDINATE_MODES:
        return _map_old_resize(op, source)

    attributes = source.pick("coordinate_transformation_mode", "nearest_mode")
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    decline_if(coordinates not in COORDINATE_MODES, f"its coordinates are {coordinates}")
    for name in ("antialias", "exclude_outside"):
        decline_if(bool(source.attributes.get(name)), f"it sets {name}")
    x, scales, sizes = source.input(0), _unless_empty(source, 2), _unless_empty(source, 3)
    policy = source.attributes.get("keep_aspect_ratio_policy", "stretch")
    decline_if(
        sizes is not None and policy != "stretch",
        f"its keep_aspect_ratio_policy is {policy}, under which scales and sizes disagree",
    )

    if axes := list(source.attributes.get("axes", ())):
        decline_if(scales is not None and sizes is not None, "it has axes, scales and sizes")
        shape = op("Shape", x)
        if scales is not None:
            one = ir.tensor(np.ones(1, np.float32))
            ones = op("ConstantOfShape", op("Shape", shape), value=one)
            scales = op("ScatterElements", ones, axes, scales)
            scales.dtype = FLOAT32
        if sizes is not None:
            sizes = op("ScatterElements", shape, axes, sizes)
    return Replacement(NEAREST_INTERP, [x, scales, sizes], attributes)


def _unless_empty(source: Source, index: int) -> ir.Value | None:
    value = source.optional(index)
    return None if value is None or shape_of(value) == (0,) else value


def _map_old_resize(op: Builder, source: Source) -> Replacement:
    """These round up on an axis that shrinks, and down on one that grows. Upsample only grows.

    Where both may happen it takes two nodes of ours, which only a gradient makes worth while.
    """
    x, scales = source.input(0), source.input(1)
    known = np.ones(1) if source.node.op_type == "Upsample" else fold_value(scales)
    shrinks, grows = (True, True) if known is None else ((known < 1).any(), (known > 1).any())
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if shrinks and grows:
        if not source.for_gradient:
            decline_if(known is not None, "at opset 10 its axes round in different ways")
            raise Declined("at opset 10 its rounding depends on scales that are not constant")
        down = op("Min", scales, 1.0)
        (x,) = op.ours(NEAREST_INTERP, [x, down], attributes | {"nearest_mode": "ceil"})
        x.dtype, scales = source.input(0).dtype or FLOAT32, op("Max", scales, 1.0)
    elif shrinks:
        attributes["nearest_mode"] = "ceil"
    return Replacement(NEAREST_INTERP, [x, scales], attributes)
