"""Pooling over windows."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("AveragePool", Trait.POOLS | Trait.WINDOWED),
    Record("LpPool", Trait.POOLS | Trait.WINDOWED),
    Record("MaxPool", Trait.POOLS | Trait.WINDOWED | Trait.SELECTS),
)
