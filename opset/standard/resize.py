"""Resize and Upsample."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Resize", Trait.RESIZES, data=1),
    Record("Upsample", Trait.RESIZES, data=1),
)
