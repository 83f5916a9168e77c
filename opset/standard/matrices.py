"""Matrix products, and the recurrent layers that are made of them."""

from ortgrad.opset.standard import mixing, shape_rules
from ortgrad.opset.standard.record import Record
from ortgrad.opset.traits import Trait

RECORDS = (
    Record(
        "Gemm",
        Trait.CONTRACTS | Trait.FAST_IN_ORT,
        parameters={0: "weight", 1: "weight", 2: "bias"},
        mixes=mixing.gemm,
    ),
    Record(
        "MatMul",
        Trait.CONTRACTS | Trait.FAST_IN_ORT,
        parameters={0: "weight", 1: "weight"},
        shape_rule=shape_rules.matmul,
        mixes=mixing.matmul,
    ),
    Record("Einsum", parameters={0: "weight", 1: "weight"}, mixes=mixing.einsum),
    Record("GRU", parameters={1: "weight", 2: "weight", 3: "bias"}),
    Record("LSTM", parameters={1: "weight", 2: "weight", 3: "bias"}),
    Record("RNN", parameters={1: "weight", 2: "weight", 3: "bias"}),
)
