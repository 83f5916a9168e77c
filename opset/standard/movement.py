"""Operators that rearrange, join or repeat whole tensors."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "Identity",
        Trait.ELEMENTWISE
        | Trait.MOVES_DATA
        | Trait.REARRANGES
        | Trait.RESHAPES
        | Trait.RUNS_NARROW,
        data=1,
    ),
    Record(
        "Flatten", Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW, data=1
    ),
    Record(
        "Reshape", Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW, data=1
    ),
    Record(
        "Squeeze", Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW, data=1
    ),
    Record(
        "Unsqueeze",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW,
        data=1,
    ),
    Record("Transpose", Trait.MOVES_DATA | Trait.REARRANGES | Trait.RUNS_NARROW, data=1),
    Record("DepthToSpace", Trait.MOVES_DATA),
    Record("SpaceToDepth", Trait.MOVES_DATA),
    Record("Concat", Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW),
    Record("Split", Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW, data=1),
    Record("Expand", Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.GENERATES, data=1),
    Record("Tile", Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.GENERATES, data=1),
    Record("Trilu", Trait.MOVES_DATA, data=1),
)
