"""Pool and PoolGrad: max and average pooling over one to three axes, in either layout.

A NaN is the maximum of its window. The first maximum, in the order of memory, takes the gradient.
"""

import onnx_ir as ir

from ortgrad.opset.conv.problem import WINDOW_ATTRIBUTES
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pool import lowering, reference
from ortgrad.opset.pool.problem import pooled_shape

_ATTRIBUTES = (
    Attribute.choice("kind", "max", "average"),
    Attribute("kernel_shape", ir.AttributeType.INTS, least=1, required=True),
    *WINDOW_ATTRIBUTES,
    Attribute.flag("ceil_mode"),
    Attribute.flag("count_include_pad"),
    Attribute.flag("channels_last"),
)


def _gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    x, y = node["X"].shape, pooled_shape(node.attributes, node["X"].shape)
    expect_shape("dY", node["dY"], y)
    return [y if x is None else x]


POOL = Operator(
    name="Pool",
    summary="ONNX's MaxPool or AveragePool, in either layout.",
    inputs=(Port("X", Role.DATA),),
    outputs=(Port("Y", Role.DATA),),
    attributes=_ATTRIBUTES,
    shape_rule=lambda node: [pooled_shape(node.attributes, node["X"].shape)],
    reference_rule=reference.forward,
    error_rule=reference.forward_error,
    lowering_rule=lowering.forward,
    domain=INTERNAL_DOMAIN,
    traits=Trait.POOLS | Trait.WINDOWED,
)

POOL_GRAD = Operator(
    name="PoolGrad",
    summary="The gradient of Pool. An average reads only the shape of X.",
    inputs=(Port("dY", Role.DATA), Port("X", Role.DATA)),
    outputs=(Port("dX", Role.DATA),),
    attributes=_ATTRIBUTES,
    shape_rule=_gradient_shapes,
    reference_rule=reference.gradient,
    error_rule=reference.gradient_error,
    lowering_rule=lowering.gradient,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (POOL, POOL_GRAD)
