"""Batch, instance, group and layer normalisation, and their kin."""

from ortgrad.opset.standard import mixing
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "BatchNormalization",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift", 3: "mean", 4: "variance"},
        mixes=mixing.all_but_batch,
    ),
    Record(
        "GroupNormalization",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift"},
        mixes=mixing.all_but_batch,
    ),
    Record(
        "InstanceNormalization",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift"},
        mixes=mixing.all_but_batch,
    ),
    Record(
        "LayerNormalization",
        Trait.NORMALIZES | Trait.FAST_IN_ORT,
        parameters={1: "scale", 2: "shift"},
        mixes=mixing.trailing_axes,
    ),
    Record(
        "RMSNormalization",
        Trait.NORMALIZES | Trait.FAST_IN_ORT,
        parameters={1: "scale"},
        mixes=mixing.trailing_axes,
    ),
    Record("LpNormalization", Trait.NORMALIZES, mixes=mixing.one_axis(-1)),
    Record("MeanVarianceNormalization", Trait.NORMALIZES),
)
