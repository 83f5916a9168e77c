"""Conv and ConvTranspose. Conversion maps them onto our operators, which have the other rules."""

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.reference import convolution

RECORDS = (
    Record(
        "Conv",
        Trait.CONTRACTS | Trait.WINDOWED,
        parameters={1: "weight", 2: "bias"},
        shape_rule=shape_rules.conv,
        reference=convolution.conv,
    ),
    Record(
        "ConvTranspose",
        Trait.CONTRACTS | Trait.WINDOWED,
        parameters={1: "weight", 2: "bias"},
        shape_rule=shape_rules.conv_transpose,
        reference=convolution.conv_transpose,
    ),
)
