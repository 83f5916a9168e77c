"""Resize and Upsample. Conversion maps a nearest Resize onto NearestInterp."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.operator import INTERNAL_DOMAIN
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.resize.linear import LINEAR_INTERP
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.bounds import Bound
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.kernels import if_accepted
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.records.spatial import separable
from ortgrad.opset.standard.reference.spatial import resize

_FIRST_OPSET_WITH_COORDINATE_MODES = 11


def given_scales(op: GradientBuilder, node: Node, index: int) -> ir.Value | None:
    scales = node.optional(index)
    return None if scales is None or op.known(scales).shape == (0,) else op.widen(scales)


def _gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    scales = given_scales(op, node, 2)
    keeps_aspect = scales is None and node["keep_aspect_ratio_policy"] != "stretch"
    crops = node["coordinate_transformation_mode"] == resize.CROP
    if node["mode"] != "linear" or node["antialias"] or crops or keeps_aspect:
        return [_transposed(op, node, dy)]
    if scales is not None and (axes := node["axes"]):
        scales = op("ScatterElements", np.ones(op.rank(node.x), np.float32), axes, scales)
    coordinates = node.pick("coordinate_transformation_mode")
    operands = (dy, op.shape(node.x), scales)
    return [op("LinearInterpGrad", *operands, domain=INTERNAL_DOMAIN, **coordinates)]


def _transposed(op: GradientBuilder, node: Node, dy: ir.Value) -> ir.Value:
    """Returns the gradient of any form, with one matrix product for each axis that may change."""
    rank = op.rank(node.x)
    axes = [axis % rank for axis in node["axes"] or range(rank)]
    for place, axis in enumerate(axes):
        if not _is_copied(op, node, axes, place):
            dy = separable.transposed_along(op, dy, _weights(op, node, axes, place), axis, rank)
    return dy


def _is_copied(op: GradientBuilder, node: Node, axes: list[int], place: int) -> bool:
    if node["coordinate_transformation_mode"] == resize.CROP:
        region = op.contents(node.input(1))
        if region is None or region[place :: len(axes)].tolist() != [0, 1]:
            return False
    if (scales := given_scales(op, node, 2)) is not None:
        return (op.known(scales).values or [None] * len(axes))[place] == 1
    stretches, axis = node["keep_aspect_ratio_policy"] == "stretch", axes[place]
    return stretches and op.sizes(node.x)[axis] == op.sizes(node.y)[axis]


def _weights(op: GradientBuilder, node: Node, axes: list[int], place: int) -> ir.Value:
    """Returns the weights along one axis, by resizing a picture for each row of an identity matrix.

    The pictures are constant down their height, which stands in for the node's other axes.
    """
    size, out = (op.shape(value, [axes[place]]) for value in (node.x, node.y))
    height, scales, sizes, region = op.value([1]), given_scales(op, node, 2), None, None
    if scales is not None:
        # A runtime copies a tensor whose shape stays, whatever the scales. So the height grows
        # exactly if the node's shape changes.
        change = op("ReduceMax", op("Abs", op.shape(node.x) - op.shape(node.y)))
        scales = op.concat(op.cast(op("Sign", change) + 1), op("Gather", scales, [place]))
    elif (policy := node["keep_aspect_ratio_policy"]) == "stretch":
        sizes = op.concat(height, out)
    else:  # The height is that of the axis which sets the scale for all.
        lengths, wanted = op.shape(node.x, axes), node.input(3)
        ratios = op.cast(wanted) / op.cast(lengths)
        decisive = op("ArgMin" if policy == "not_larger" else "ArgMax", ratios)
        height = op("Gather", lengths, decisive)
        sizes = op("Gather", wanted, op.concat(decisive, [place]))
    if node["coordinate_transformation_mode"] == resize.CROP:
        start, end = (op("Gather", node.input(1), [at]) for at in (place, place + len(axes)))
        region = op.concat(
            np.zeros(1, np.float32), op.cast(start), np.ones(1, np.float32), op.cast(end)
        )
    rows = op("Unsqueeze", separable.identity(op, size), [0, 2])
    pictures = op("Expand", rows, op.concat(height, [1]))
    attributes = node.attributes | {"axes": [2, 3], "extrapolation_value": 0.0}
    resized = op("Resize", pictures, region, scales, sizes, **attributes)
    return op("Squeeze", op("Gather", resized, 0, axis=2), [0])


def _fast(op: Builder, node: Node) -> ir.Value:
    given, x = node.attributes, node.x
    decline_if(given.get("mode") != "linear", "it is not linear")
    decline_if(
        bool(given.get("antialias") or given.get("exclude_outside")), "it has another filter"
    )
    decline_if(
        given.get("keep_aspect_ratio_policy", "stretch") != "stretch", "it keeps its aspect ratio"
    )
    if node.opset < _FIRST_OPSET_WITH_COORDINATE_MODES:
        attributes = {"coordinate_transformation_mode": "asymmetric"}
        return if_accepted(op, LINEAR_INTERP, node.inputs, attributes)
    scales, sizes = (
        value if value and op.known(value).shape != (0,) else None
        for value in map(node.optional, (2, 3))
    )
    if axes := list(given.get("axes", ())):
        scales, sizes = _for_all_axes(op, x, axes, scales, sizes)
    attributes = node.pick("coordinate_transformation_mode")
    return if_accepted(op, LINEAR_INTERP, [x, scales, sizes], attributes)


def _for_all_axes(
    op: Builder, x: ir.Value, axes: list[int], scales: ir.Value | None, sizes: ir.Value | None
) -> tuple[ir.Value | None, ir.Value | None]:
    rank, listed = len(op.known(x).shape or ()), scales or sizes
    if listed is None or (scales and sizes) or op.known(listed).shape != (len(axes),):
        raise Declined("its lists are unclear")
    decline_if(not all(-rank <= axis < rank for axis in axes), "an axis is out of range")
    places = np.arange(rank)
    places[axes] = rank + np.arange(len(axes))
    others = np.ones(rank, np.float32) if scales else op("Shape", x)
    full = op("Gather", op("Concat", others, listed, axis=0), places)
    return (full, None) if scales else (None, full)


_resizing = kind(
    Trait.RESIZES,
    data=1,
    shape_rule=shape_rules.resize,
    fast=_fast,
    reference=resize.resize,
    bound=Bound(decide=resize.outcome),
)

RECORDS = (
    _resizing("Resize", gradient=_gradient, example={"mode": "linear", "sizes": [2, 4, 5, 7]}),
    _resizing("Upsample", example={"mode": "linear", "scales": np.array([1, 1, 2, 2], np.float32)}),
)
