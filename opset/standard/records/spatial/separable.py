"""The gradient of an operator that is linear, and works on one axis at a time.

Its weights along an axis are found by running the operator itself on an identity matrix. So the
gradient is the transpose of what the runtime computes, however that rounds its coordinates.
"""

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.standard.records.spatial.windows import counting


def identity(op: Builder, size: ir.Value) -> ir.Value:
    """Returns an identity matrix. `size` is a list of one integer."""
    return op("Where", op("Equal", counting(op, size, following=1), counting(op, size)), 1.0, 0.0)


def transposed_along(
    op: Builder, dy: ir.Value, weights: ir.Value, axis: int, rank: int
) -> ir.Value:
    """Takes dY back through `weights`, which have a row for an input and a column for an output."""
    if axis == rank - 1:
        return op("MatMul", dy, op("Transpose", weights, perm=[1, 0]))
    swap = list(range(rank))
    swap[axis], swap[-2] = rank - 2, axis
    return op.transpose(op("MatMul", weights, op.transpose(dy, swap)), swap)
