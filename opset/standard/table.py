"""The tables of ONNX's operators, and of those that ONNX Runtime adds."""

from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.records import (
    activations,
    arithmetic,
    contrib,
    convolution,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    pooling,
    quantized,
    reductions,
    resize,
    sources,
)
from ortgrad.opset.standard.records.algebra import ranking
from ortgrad.opset.standard.records.control import recurrent, sequences
from ortgrad.opset.standard.records.spatial import deform_conv, grid, patches, regions

_FAMILIES = (
    activations,
    arithmetic,
    convolution,
    deform_conv,
    grid,
    indexing,
    losses,
    matrices,
    movement,
    normalization,
    patches,
    pooling,
    quantized,
    ranking,
    recurrent,
    reductions,
    regions,
    resize,
    sequences,
    sources,
)

STANDARD: dict[str, Record] = {
    record.name: record for family in _FAMILIES for record in family.RECORDS
}

_CONTRIB_FAMILIES = (contrib,)

# By domain and name. A few of them are in the default domain, though ONNX does not know them.
CONTRIB: dict[tuple[str, str], Record] = {
    (record.domain, record.name): record
    for family in _CONTRIB_FAMILIES
    for record in family.RECORDS
} | {(record.domain, record.name): record for record in quantized.CONTRIB_RECORDS}
