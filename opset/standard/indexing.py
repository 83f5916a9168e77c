"""Operators that pick or place elements by position."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Gather", Trait.MOVES_DATA | Trait.RUNS_NARROW, data=1),
    Record("GatherElements", Trait.MOVES_DATA | Trait.RUNS_NARROW, data=1),
    Record("GatherND", Trait.MOVES_DATA | Trait.RUNS_NARROW, data=1),
    Record("Slice", Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW, data=1),
    Record("Pad", Trait.MOVES_DATA | Trait.KEEPS_AXES),
    Record("Compress", Trait.MOVES_DATA, data=1),
    Record("OneHot"),
    Record("Scatter"),
    Record("ScatterElements"),
    Record("ScatterND"),
    Record("NonZero"),
)
