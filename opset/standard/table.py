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
from ortgrad.opset.standard.records.algebra import (
    attention,
    einsum,
    integers,
    products,
    ranking,
    scatter,
    signal,
    stateful,
    trigonometry,
)
from ortgrad.opset.standard.records.control import recurrent, sequences
from ortgrad.opset.standard.records.spatial import deform_conv, grid, patches, regions

_FAMILIES = (
    activations,
    arithmetic,
    attention,
    convolution,
    deform_conv,
    einsum,
    grid,
    indexing,
    integers,
    losses,
    matrices,
    movement,
    normalization,
    patches,
    pooling,
    products,
    quantized,
    ranking,
    recurrent,
    reductions,
    regions,
    resize,
    scatter,
    sequences,
    signal,
    sources,
    stateful,
    trigonometry,
)

STANDARD: dict[str, Record] = {
    record.name: record for family in _FAMILIES for record in family.RECORDS
}

# By domain and name. A few of them are in the default domain, though ONNX does not know them.
CONTRIB: dict[tuple[str, str], Record] = {
    (record.domain, record.name): record
    for record in (*contrib.RECORDS, *quantized.CONTRIB_RECORDS)
}
