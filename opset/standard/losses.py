"""The softmax family, and the losses that are built on it."""

from ortgrad.opset.standard import mixing, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "Softmax",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        loss="cross_entropy",
        shape_rule=shape_rules.like_input,
        mixes=mixing.one_axis(-1),
    ),
    Record(
        "LogSoftmax",
        Trait.STAYS_WIDE | Trait.FAST_IN_ORT,
        loss="cross_entropy",
        shape_rule=shape_rules.like_input,
        mixes=mixing.one_axis(-1),
    ),
    Record("Hardmax", mixes=mixing.one_axis(-1)),
    Record("NegativeLogLikelihoodLoss", Trait.STAYS_WIDE),
    Record("SoftmaxCrossEntropyLoss", Trait.STAYS_WIDE),
)
