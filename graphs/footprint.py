"""The least memory that a graph needs, as far as its shapes are known before it runs."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from ortgrad.opset.memory import require_memory
from ortgrad.opset.shapes import shape_of
from ortgrad.opset.table import describe

_VIEWS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def check_fits(graph: ir.Graph, element_bytes: int | None = None) -> None:
    """A node's tensors exist together, and so do the graph's inputs and outputs.

    `element_bytes` replaces the size of every type, for work that holds wider copies.
    """
    for node in graph:
        values = node.outputs if node.op_type in _VIEWS else [*node.inputs, *node.outputs]
        require_memory(f"{describe(node)}: it", _bytes(values, element_bytes))
    edges = [*graph.inputs, *graph.outputs]
    require_memory("holding all inputs and outputs", _bytes(edges, None))


def _bytes(values: Iterable[ir.Value | None], element_bytes: int | None) -> int:
    total = 0
    for value in set(values):
        if value is None or not isinstance(value.type, ir.TensorType):
            continue
        shape, dtype = shape_of(value), value.type.dtype
        sizes = [size for size in shape or () if isinstance(size, int)]
        if shape is not None and len(sizes) == len(shape) and dtype != ir.DataType.STRING:
            total += int(math.prod(sizes) * (element_bytes or dtype.itemsize))
    return total
