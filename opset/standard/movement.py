"""Operators that rearrange, join or repeat whole tensors."""

from ortgrad.opset.standard import folds, mixing, shape_rules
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
        fold=folds.identity,
    ),
    Record(
        "Flatten",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.flatten,
    ),
    Record(
        "Reshape",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.reshape,
        fold=folds.reshape,
    ),
    Record(
        "Squeeze",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.squeeze,
        fold=folds.squeeze,
    ),
    Record(
        "Unsqueeze",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RESHAPES | Trait.RUNS_NARROW,
        data=1,
        fold=folds.unsqueeze,
    ),
    Record(
        "Transpose",
        Trait.MOVES_DATA | Trait.REARRANGES | Trait.RUNS_NARROW,
        data=1,
        fold=folds.transpose,
    ),
    Record(
        "DepthToSpace",
        Trait.MOVES_DATA,
        shape_rule=shape_rules.depth_to_space,
        mixes=mixing.all_but_batch,
    ),
    Record(
        "SpaceToDepth",
        Trait.MOVES_DATA,
        shape_rule=shape_rules.space_to_depth,
        mixes=mixing.all_but_batch,
    ),
    Record(
        "Concat",
        Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW,
        shape_rule=shape_rules.concat,
        fold=folds.concat,
        mixes=mixing.nothing,
    ),
    Record(
        "Split",
        Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.RUNS_NARROW,
        data=1,
        shape_rule=shape_rules.split,
        mixes=mixing.nothing,
    ),
    Record(
        "Expand",
        Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.GENERATES,
        data=1,
        shape_rule=shape_rules.expand,
        fold=folds.expand,
        mixes=mixing.nothing,
    ),
    Record(
        "Tile",
        Trait.MOVES_DATA | Trait.KEEPS_AXES | Trait.GENERATES,
        data=1,
        shape_rule=shape_rules.tile,
        mixes=mixing.nothing,
    ),
    Record("Trilu", Trait.MOVES_DATA, data=1, mixes=mixing.matrices),
)
