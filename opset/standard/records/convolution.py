"""Conv and ConvTranspose. Conversion maps them onto our operators, which have the other rules."""

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.reference import convolution

_layer = kind(Trait.CONTRACTS | Trait.WINDOWED, parameters={1: "weight", 2: "bias"})

RECORDS = (
    _layer("Conv", shape_rule=shape_rules.conv, reference=convolution.conv),
    _layer(
        "ConvTranspose", shape_rule=shape_rules.conv_transpose, reference=convolution.conv_transpose
    ),
)
