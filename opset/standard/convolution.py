"""Conv and ConvTranspose."""

from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "Conv",
        Trait.CONTRACTS | Trait.WINDOWED,
        parameters={1: "weight", 2: "bias"},
        shape_rule=shape_rules.conv,
    ),
    Record(
        "ConvTranspose",
        Trait.CONTRACTS | Trait.WINDOWED,
        parameters={1: "weight", 2: "bias"},
        shape_rule=shape_rules.conv_transpose,
    ),
)
