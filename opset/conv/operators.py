"""ConvFprop, ConvDgrad and ConvWgrad."""

import dataclasses

import onnx_ir as ir

from ortgrad.opset.conv import lowering, reference
from ortgrad.opset.conv.problem import WINDOW_ATTRIBUTES, ConvProblem, spatial_rank
from ortgrad.opset.core.operator import Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape, firmer
from ortgrad.opset.core.traits import Trait

MATH = Attribute.choice("math", "fast", "strict", "tf32")
# This key of the metadata holds `math` where no attribute can: on a standard convolution in a
# function body, and on a strict model, which may have no convolution at all.
MATH_NOTE = "ortgrad.math"
_KERNEL_SHAPE = Attribute("kernel_shape", ir.AttributeType.INTS, least=1)
_SHARED_ATTRIBUTES = (
    *WINDOW_ATTRIBUTES,
    Attribute("group", ir.AttributeType.INT, 1, least=1),
    Attribute.flag("channels_last"),
    Attribute.choice("mode", "cross_correlation", "convolution"),
    MATH,
)
_X, _DY = Port("X", Role.DATA), Port("dY", Role.DATA)
_W, _B = Port("W", Role.PARAMETER), Port("B", Role.PARAMETER, optional=True)


def _forward_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, w = node["X"].shape, node["W"].shape
    rank = spatial_rank(node.attributes, x, w)
    if rank is None:
        return [None]
    problem = ConvProblem.of(node.attributes, rank)
    y = problem.output_shape("X", x, w)
    expect_shape("B", node.get("B"), (problem.split("Y", y)[1],))
    return [y]


def _data_gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, dy, w = node["x_shape"].as_shape("x_shape"), node["dY"].shape, node["W"].shape
    rank = spatial_rank(node.attributes, x, dy, w)
    if rank is None:
        return [None]
    problem = ConvProblem.of(node.attributes, rank)
    expect_shape("dY", node["dY"], problem.output_shape("x_shape", x, w))
    batch, channels, sizes = problem.split("x_shape", x)
    if isinstance(per_group := problem.for_filter.split("W", w)[1], int):
        channels = per_group * problem.groups
    expect_shape("B", node.get("B"), (channels,))
    return [problem.join(firmer(batch, problem.split("dY", dy)[0]), channels, sizes)]


def _weight_gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, dy, kernel = node["X"].shape, node["dY"].shape, node.attributes["kernel_shape"]
    problem = ConvProblem.of(node.attributes, len(kernel) if x is None else len(x) - 2)
    filters = problem.split("dY", dy)[1]
    per_group = problem.per_group("input", problem.split("X", x)[1])
    w = problem.for_filter.join(filters, per_group, kernel)
    expect_shape("dY", node["dY"], problem.output_shape("X", x, w))
    return [w, (filters,)]


CONV_FPROP = Operator(
    name="ConvFprop",
    summary="Convolution over one to three spatial axes, with an optional bias.",
    inputs=(_X, _W, _B),
    outputs=(Port("Y", Role.DATA),),
    attributes=(_KERNEL_SHAPE, *_SHARED_ATTRIBUTES),
    shape_rule=_forward_shapes,
    reference_rule=reference.forward,
    error_rule=reference.forward_error,
    lowering_rule=lowering.forward,
    traits=Trait.CONTRACTS | Trait.WINDOWED,
    parameters={1: "weight", 2: "bias"},
)

CONV_DGRAD = Operator(
    name="ConvDgrad",
    summary="The gradient of ConvFprop with respect to X. With a bias, it is ConvTranspose.",
    inputs=(_DY, _W, Port("x_shape", Role.INT64), _B),
    outputs=(Port("dX", Role.DATA),),
    attributes=(_KERNEL_SHAPE, *_SHARED_ATTRIBUTES),
    shape_rule=_data_gradient_shapes,
    reference_rule=reference.data_gradient,
    error_rule=reference.data_gradient_error,
    lowering_rule=lowering.data_gradient,
    traits=Trait.CONTRACTS | Trait.WINDOWED,
    parameters={1: "weight", 3: "bias"},
)

CONV_WGRAD = Operator(
    name="ConvWgrad",
    summary="The gradient of ConvFprop with respect to W and B, in float32.",
    inputs=(_DY, _X),
    outputs=(Port("dW", Role.FLOAT32), Port("dB", Role.FLOAT32, optional=True)),
    attributes=(
        dataclasses.replace(_KERNEL_SHAPE, required=True),
        *_SHARED_ATTRIBUTES,
        Attribute("split_k", ir.AttributeType.INT, 0, least=0),
    ),
    shape_rule=_weight_gradient_shapes,
    reference_rule=reference.weight_gradient,
    error_rule=reference.weight_gradient_error,
    lowering_rule=lowering.weight_gradient,
    traits=Trait.CONTRACTS | Trait.WINDOWED,
)
