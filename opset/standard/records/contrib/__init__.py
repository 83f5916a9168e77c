"""The float operators that ONNX Runtime adds to ONNX, most of which its optimizers write."""

from ortgrad.opset.standard.records.contrib import (
    activations,
    attention,
    blocked,
    grouped_attention,
    layers,
    legacy,
    normalization,
)

_FAMILIES = (activations, attention, blocked, grouped_attention, layers, legacy, normalization)

RECORDS = tuple(record for family in _FAMILIES for record in family.RECORDS)
