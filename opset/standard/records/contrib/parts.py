"""What the records of ORT's fused operators share."""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import Declined
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.record import kind
from ortgrad.opset.standard.schemas import MICROSOFT

fused = kind(Trait.FUSED, domain=MICROSOFT)


def plus(x: ir.Value, *terms: ir.Value | None) -> ir.Value:
    """Adds those of the terms that are present, in their order."""
    return sum(filter(None, terms), x)


def fixed_size(op: Builder, value: ir.Value, axis: int) -> int:
    size = op.sizes(value)[axis]
    if not isinstance(size, int):
        raise Declined(f"the size of axis {axis} of {value.name!r} is not fixed")
    return size


def length(op: Builder, value: ir.Value, axis: int) -> ir.Value:
    """Returns the size of an axis as a scalar."""
    size = op.sizes(value)[axis]
    return op.value(size) if isinstance(size, int) else op("Gather", op.shape(value), axis)


def positions(op: Builder, value: ir.Value, axis: int) -> ir.Value:
    """Returns 0, 1, 2 and so on, along an axis."""
    return op("Range", 0, length(op, value, axis), 1)


def channels_first(op: Builder, value: ir.Value) -> ir.Value:
    last = op.rank(value) - 1
    return op.transpose(value, [0, last, *range(1, last)])


def channels_last(op: Builder, value: ir.Value) -> ir.Value:
    return op.transpose(value, [0, *range(2, op.rank(value)), 1])
