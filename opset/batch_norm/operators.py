"""BatchNormMixed and BatchNormMixedGrad."""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.batch_norm import lowering, reference
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.operator import Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, expect_shape, firmer, show
from ortgrad.opset.core.traits import Trait

RANKS = range(2, 6)

_FLAGS = (Attribute.flag("training_mode"), Attribute.flag("channels_last"))


def _per_channel(*names: str, optional: bool = False) -> tuple[Port, ...]:
    return tuple(Port(name, Role.FLOAT32, optional) for name in names)


def _channel_shape(node: Operands[ValueInfo]) -> Shape:
    """Returns the shape that every input but X and dY must have, and checks that they do."""
    x, channels = node["X"].shape, None
    if x is not None:
        require(len(x) in RANKS, f"X {show(x)} must have rank 2 to 5")
        channels = x[-1 if node.attributes["channels_last"] else 1]
    for name, given in node.inputs.items():
        if name not in ("X", "dY") and given.shape is not None:
            expect_shape(name, given, (channels,))
            channels = firmer(channels, given.shape[0])
    return (channels,)


def _forward_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    return [node["X"].shape, *[_channel_shape(node)] * 4]


def _gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    expect_shape("dY", node["dY"], node["X"].shape)
    return [node["X"].shape, *[_channel_shape(node)] * 2]


BATCH_NORM_MIXED = Operator(
    name="BatchNormMixed",
    summary="Batch normalisation of float32, bf16 or fp16 data with float32 parameters.",
    inputs=(Port("X", Role.DATA), *_per_channel("scale", "B", "mean", "var")),
    outputs=(
        Port("Y", Role.DATA),
        *_per_channel("running_mean", "running_var", "saved_mean", "saved_inv_std", optional=True),
    ),
    attributes=(
        Attribute("epsilon", ir.AttributeType.FLOAT, float(np.float32(1e-5)), least=0),
        Attribute("momentum", ir.AttributeType.FLOAT, float(np.float32(0.9))),
        *_FLAGS,
    ),
    shape_rule=_forward_shapes,
    reference_rule=reference.forward,
    error_rule=reference.forward_error,
    lowering_rule=lowering.forward,
    traits=Trait.NORMALIZES,
    parameters={1: "scale", 2: "shift", 3: "mean", 4: "variance"},
)

BATCH_NORM_MIXED_GRAD = Operator(
    name="BatchNormMixedGrad",
    summary="The gradient of BatchNormMixed, through batch or frozen statistics.",
    inputs=(
        Port("dY", Role.DATA),
        Port("X", Role.DATA),
        *_per_channel("scale", "saved_mean", "saved_inv_std"),
    ),
    outputs=(Port("dX", Role.DATA, optional=True), *_per_channel("dscale", "dB", optional=True)),
    attributes=_FLAGS,
    shape_rule=_gradient_shapes,
    reference_rule=reference.gradient,
    error_rule=reference.gradient_error,
    lowering_rule=lowering.gradient,
    traits=Trait.NORMALIZES,
)
