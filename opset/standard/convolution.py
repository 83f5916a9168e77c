"""Conv and ConvTranspose."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Conv", Trait.CONTRACTS | Trait.WINDOWED, parameters={1: "weight", 2: "bias"}),
    Record("ConvTranspose", Trait.CONTRACTS | Trait.WINDOWED, parameters={1: "weight", 2: "bias"}),
)
