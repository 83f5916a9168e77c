"""The softmax family, and the losses that are built on it."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Softmax", Trait.STAYS_WIDE | Trait.FAST_IN_ORT, loss="cross_entropy"),
    Record("LogSoftmax", Trait.STAYS_WIDE | Trait.FAST_IN_ORT, loss="cross_entropy"),
    Record("Hardmax"),
    Record("NegativeLogLikelihoodLoss", Trait.STAYS_WIDE),
    Record("SoftmaxCrossEntropyLoss", Trait.STAYS_WIDE),
)
