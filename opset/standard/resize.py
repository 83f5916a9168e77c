"""Resize and Upsample."""

from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Resize", Trait.RESIZES, data=1, shape_rule=shape_rules.resize),
    Record("Upsample", Trait.RESIZES, data=1, shape_rule=shape_rules.resize),
)
