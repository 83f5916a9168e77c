"""Activation functions, and Dropout."""

from ortgrad.opset.standard import mixing, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("Celu", Trait.ELEMENTWISE),
    Record("Elu", Trait.ELEMENTWISE),
    Record("Gelu", Trait.ELEMENTWISE),
    Record("HardSigmoid", Trait.ELEMENTWISE),
    Record("HardSwish", Trait.ELEMENTWISE),
    Record("LeakyRelu", Trait.ELEMENTWISE),
    Record("Mish", Trait.ELEMENTWISE),
    Record("Selu", Trait.ELEMENTWISE),
    Record("Sigmoid", Trait.ELEMENTWISE, loss="binary_cross_entropy"),
    Record("Softplus", Trait.ELEMENTWISE),
    Record("Softsign", Trait.ELEMENTWISE),
    Record("Swish", Trait.ELEMENTWISE),
    Record("Tanh", Trait.ELEMENTWISE),
    Record("Clip", Trait.ELEMENTWISE | Trait.SELECTS),
    Record("Relu", Trait.ELEMENTWISE | Trait.SELECTS),
    Record("ThresholdedRelu", Trait.ELEMENTWISE | Trait.SELECTS),
    Record("PRelu", Trait.ELEMENTWISE, parameters={1: "slope"}, shape_rule=shape_rules.like_input),
    Record("Dropout", Trait.RANDOM, data=1, mixes=mixing.nothing),
)
