"""Pooling over windows."""

from ortgrad.opset.standard import shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("AveragePool", Trait.POOLS | Trait.WINDOWED, shape_rule=shape_rules.pool),
    Record("LpPool", Trait.POOLS | Trait.WINDOWED, shape_rule=shape_rules.pool),
    Record("MaxPool", Trait.POOLS | Trait.WINDOWED | Trait.SELECTS, shape_rule=shape_rules.pool),
)
