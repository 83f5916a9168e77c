"""Batch, instance, group and layer normalisation, and their kin."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "BatchNormalization",
        Trait.NORMALIZES,
        parameters={1: "scale", 2: "shift", 3: "mean", 4: "variance"},
    ),
    Record("GroupNormalization", Trait.NORMALIZES, parameters={1: "scale", 2: "shift"}),
    Record("InstanceNormalization", Trait.NORMALIZES, parameters={1: "scale", 2: "shift"}),
    Record(
        "LayerNormalization",
        Trait.NORMALIZES | Trait.FAST_IN_ORT,
        parameters={1: "scale", 2: "shift"},
    ),
    Record("RMSNormalization", Trait.NORMALIZES | Trait.FAST_IN_ORT, parameters={1: "scale"}),
    Record("LpNormalization", Trait.NORMALIZES),
    Record("MeanVarianceNormalization", Trait.NORMALIZES),
)
