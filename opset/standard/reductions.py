"""Operators that combine the elements along some axes."""

from ortgrad.opset.standard import folds, mixing
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record("ReduceSum", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceL1", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceL2", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceLogSum", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceLogSumExp", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceProd", Trait.REDUCES | Trait.STAYS_WIDE, data=1, fold=folds.product),
    Record("ReduceSumSquare", Trait.REDUCES | Trait.STAYS_WIDE, data=1),
    Record("ReduceMean", Trait.REDUCES, data=1),
    Record("ReduceMax", Trait.REDUCES | Trait.SELECTS, data=1),
    Record("ReduceMin", Trait.REDUCES | Trait.SELECTS, data=1),
    Record("ArgMax", Trait.REDUCES),
    Record("ArgMin", Trait.REDUCES),
    Record("GlobalAveragePool", Trait.REDUCES | Trait.POOLS),
    Record("GlobalLpPool", Trait.REDUCES | Trait.POOLS),
    Record("GlobalMaxPool", Trait.REDUCES | Trait.POOLS | Trait.SELECTS),
    Record("CumSum", Trait.STAYS_WIDE, data=1, mixes=mixing.cumulative),
)
