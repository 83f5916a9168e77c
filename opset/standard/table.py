"""The table of standard operators."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records import (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    opaque,
    pooling,
    reductions,
    resize,
    sources,
)

_FAMILIES = (
    activations,
    arithmetic,
    convolution,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    opaque,
    pooling,
    reductions,
    resize,
    sources,
)

STANDARD: dict[str, Record] = {
    record.name: record for family in _FAMILIES for record in family.RECORDS
}
