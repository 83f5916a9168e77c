"""Operators that the float64 reference cannot evaluate."""

from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing
from ortgrad.opset.standard.record import Record

RECORDS = (
    # These round to integers, at ties that float64 would break differently.
    Record("DynamicQuantizeLinear", Trait.NO_REFERENCE),
    Record("QLinearConv", Trait.NO_REFERENCE),
    Record("QLinearMatMul", Trait.NO_REFERENCE),
    Record("QuantizeLinear", Trait.NO_REFERENCE, mixes=mixing.quantized),
)
