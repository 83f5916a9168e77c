"""NearestInterp and NearestInterpGrad."""

import math

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array, widen
from ortgrad.opset.core.operator import Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Dim, Shape, ValueInfo, expect_shape, shape_of, show
from ortgrad.opset.core.sizes import Size, function
from ortgrad.opset.core.sums import roundoff_of_sums
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.resize.nearest_index import (
    COORDINATE_MODES,
    ROUNDING_MODES,
    scaled_size,
    source_indices,
)

_ATTRIBUTES = (
    Attribute.choice("coordinate_transformation_mode", *COORDINATE_MODES),
    Attribute.choice("nearest_mode", *ROUNDING_MODES),
)
_SCALES = Port("scales", Role.FLOAT32, optional=True)
_LARGEST_SIZE = 2**56


def scaled_dim(size: Dim, scale: float | Size | None) -> Dim:
    if scale is None or isinstance(scale, Size):
        return None
    require(math.isfinite(scale) and scale > 0, f"scales must be positive and finite, not {scale}")
    if isinstance(size, Size):
        # The product is rounded to float32. For these scales that is exact up to 2**24 cells.
        above, below = scale.as_integer_ratio()
        return size * above // below if 1 in (above, below) else function("scaled", size, scale)
    if not isinstance(size, int):
        return size if scale == 1 else None
    require(size * scale <= _LARGEST_SIZE, f"a scale of {scale} makes Y too large")
    return scaled_size(size, scale)


def _scaled_shape(x: Shape | None, scales: tuple[float | None, ...] | None) -> Shape | None:
    if scales is None:
        return None if x is None else (None,) * len(x)
    x = (None,) * len(scales) if x is None else x
    require(len(scales) == len(x), f"scales must have one value for each axis of X {show(x)}")
    return tuple(map(scaled_dim, x, scales))


def _check_sizes(x: Shape | None, name: str, y: Shape | None) -> None:
    require(x != (), "X must have at least one axis")
    if x is None or y is None:
        return
    require(len(x) == len(y), f"{name} {show(y)} must have the rank of X {show(x)}")
    for size, out in zip(x, y, strict=True):
        fills = size == 0 and isinstance(out, int) and out > 0
        require(not fills, f"X {show(x)} has an empty axis that {name} {show(y)} would fill")


def _forward_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x = node["X"].shape
    scales = node["scales"].as_list("scales") if "scales" in node.inputs else ()
    sizes = node["sizes"].as_shape("sizes") if "sizes" in node.inputs else ()
    both, neither = bool(scales and sizes), scales == sizes == ()
    require(not both and not neither, "exactly one of scales and sizes must be given")
    if not sizes:
        return [_scaled_shape(x, scales or None)]
    _check_sizes(x, "sizes", sizes)
    return [sizes]


def _gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, dy = node["x_shape"].as_shape("x_shape"), node["dY"].shape
    if scales := node["scales"].as_list("scales") if "scales" in node.inputs else ():
        expect_shape("dY", node["dY"], _scaled_shape(x, scales))
    _check_sizes(x, "dY", dy)
    return [x if x is not None or dy is None else (None,) * len(dy)]


def given_scales(node: Operands[Array]) -> Array | None:
    return node["scales"] if "scales" in node.inputs and node["scales"].size else None


def output_shape(node: Operands[Array]) -> list[int]:
    if (scales := given_scales(node)) is None:
        return [int(size) for size in node["sizes"]]
    return list(map(scaled_size, node["X"].shape, scales))


def _forward(node: Operands[Array]) -> list[Array]:
    x, y_shape, scales = node["X"], output_shape(node), given_scales(node)
    return [widen(x)[np.ix_(*source_indices(node.attributes, x.shape, y_shape, scales))]]


def _gradient(node: Operands[Array]) -> list[Array]:
    dy, dx = widen(node["dY"]), np.zeros(node["x_shape"])
    np.add.at(
        dx, np.ix_(*source_indices(node.attributes, dx.shape, dy.shape, given_scales(node))), dy
    )
    return [dx]


def _gradient_error(node: Operands[Array]) -> list[Array]:
    def gradient_of(dy: Array) -> Array:
        return _gradient(node.with_input("dY", dy))[0]

    terms = int(gradient_of(np.ones(node["dY"].shape)).max(initial=0))
    return [roundoff_of_sums(node["dY"], terms, gradient_of) * gradient_of(np.abs(node["dY"]))]


def unless_empty(value: ir.Value | None) -> ir.Value | None:
    return None if value is None or shape_of(value) == (0,) else value


def _lower_forward(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    scales, sizes = unless_empty(node.get("scales")), unless_empty(node.get("sizes"))
    return [op("Resize", op.cast(node["X"]), None, scales, sizes, **node.attributes)]


def _lower_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    """Scatters each dY to its source, found by resizing the inputs' flat indices in ORT."""
    dy, x_shape, scales = op.cast(node["dY"]), node["x_shape"], unless_empty(node.get("scales"))
    count = op("ReduceProd", x_shape)
    ramp = op.cast(op("Range", 0, op("Squeeze", count), 1), ir.DataType.INT32)
    sizes = op("Shape", dy) if scales is None else None
    shaped_ramp = op("Reshape", ramp, x_shape, allowzero=1)
    sources = op("Resize", shaped_ramp, None, scales, sizes, **node.attributes)
    flat_sources, flat_dy = op("Reshape", sources, [-1]), op("Reshape", dy, [-1])
    sums = op(
        "ScatterElements", op("ConstantOfShape", count), flat_sources, flat_dy, reduction="add"
    )
    return [op("Reshape", sums, x_shape, allowzero=1)]


NEAREST_INTERP = Operator(
    name="NearestInterp",
    summary="Nearest-neighbour resize of any axes, with the indices of ONNX Runtime's Resize.",
    inputs=(Port("X", Role.DATA), _SCALES, Port("sizes", Role.INT64, optional=True)),
    outputs=(Port("Y", Role.DATA),),
    attributes=_ATTRIBUTES,
    shape_rule=_forward_shapes,
    reference_rule=_forward,
    error_rule=lambda node: [np.zeros(())],
    lowering_rule=_lower_forward,
    traits=Trait.RESIZES,
)

NEAREST_INTERP_GRAD = Operator(
    name="NearestInterpGrad",
    summary="The gradient of NearestInterp: each dY is added to the input that it was read from.",
    inputs=(Port("dY", Role.DATA), Port("x_shape", Role.INT64), _SCALES),
    outputs=(Port("dX", Role.DATA),),
    attributes=_ATTRIBUTES,
    shape_rule=_gradient_shapes,
    reference_rule=_gradient,
    error_rule=_gradient_error,
    lowering_rule=_lower_gradient,
    traits=Trait.SUMS | Trait.RESIZES,
)
