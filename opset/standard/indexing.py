"""Operators that pick or place elements by position."""

from ortgrad.opset.standard import folds, mixing, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "Gather",
        Trait.MOVES_DATA | Trait.RUNS_NARROW,
        data=1,
        fold=folds.gather,
        mixes=mixing.one_axis(0),
    ),
    Record(
        "GatherElements", Trait.MOVES_DATA | Trait.RUNS_NARROW, data=1, mixes=mixing.one_axis(0)
    ),
    Record("GatherND", Trait.MOVES_DATA | Trait.RUNS_NARROW, data=1),
    Record(
        "Slice",
        Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.sliced,
        fold=folds.sliced,
        mixes=mixing.sliced,
    ),
    Record(
        "Pad", Trait.MOVES_DATA | Trait.KEEPS_AXES, shape_rule=shape_rules.pad, mixes=mixing.padded
    ),
    Record("Compress", Trait.MOVES_DATA, data=1),
    Record("OneHot"),
    Record("Scatter"),
    Record("ScatterElements", fold=folds.scatter_elements),
    Record("ScatterND"),
    Record("NonZero"),
)
