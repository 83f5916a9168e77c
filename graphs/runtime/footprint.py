"""The least memory that a graph needs, as far as its shapes are known before it runs."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.editing import reads
from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import describe, has_trait
from ortgrad.opset.core.traits import Trait


def check_fits(graph: ir.Graph, element_bytes: int | None = None) -> None:
    """A node's tensors exist together, and so do the graph's inputs and outputs.

    `element_bytes` replaces the size of every type, for work that holds wider copies.
    """
    for node in graph:
        values = node.outputs if has_trait(node, Trait.RESHAPES) else [*node.inputs, *node.outputs]
        require_memory(f"{describe(node)}: it", _bytes(values, element_bytes))
    edges = [*graph.inputs, *graph.outputs]
    require_memory("holding all inputs and outputs", _bytes(edges, None))


def last_uses(nodes: Sequence[ir.Node]) -> dict[ir.Node, list[ir.Value]]:
    """For each node, the values that it reads or writes, and that no later node reads."""
    last = {value: node for node in nodes for value in (*reads(node), *node.outputs)}
    dying: dict[ir.Node, list[ir.Value]] = {node: [] for node in nodes}
    for value, node in last.items():
        dying[node].append(value)
    return dying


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
