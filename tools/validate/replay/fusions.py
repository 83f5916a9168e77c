"""Finds the groups of nodes that another runtime may compute as one function.

Exporters spell layer norm, Gelu, Softmax and quantised operators as several nodes, which runtimes
recognise. Asked for the tensors inside, a runtime may compute those on the side and still fuse the
group. The last node has then never read the inputs that the trace shows for it.
"""

from collections.abc import Iterator, Mapping, Set

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.opset.core.table import has_trait
from ortgrad.opset.core.traits import Trait

# A convolution or a matrix product is not among these, because it costs too much to compute twice.
_CHEAP = Trait.ELEMENTWISE | Trait.REDUCES | Trait.RESHAPES | Trait.CASTS
# The longest of the usual spellings, that of a layer norm with Casts, has 11 nodes.
_MOST_NODES = 12


def fusible_groups(
    last: ir.Node, activations: Set[ir.Value], order: Mapping[ir.Node, int]
) -> Iterator[list[ir.Node]]:
    """Yields each group that ends in `last`, with its nodes in graph order.

    A group is a node with those that dequantise its inputs, or a function of one activation which
    several of its nodes read. A mere chain is none, since its tensors are at hand even when fused.
    """
    before = filter(None, (value.producer() for value in operands(last)))
    if dequantizers := {node for node in before if has_trait(node, Trait.DEQUANTIZES)}:
        yield [*sorted(dequantizers, key=order.__getitem__), last]

    group: list[ir.Node] = []
    sources: set[ir.Value] = set()
    node: ir.Node | None = last
    while node and node.graph is last.graph and has_trait(node, _CHEAP):
        group = [node, *group]
        sources = (sources - set(node.outputs)) | (set(operands(node)) & activations)
        if len(sources) == 1 and sum(not sources.isdisjoint(n.inputs) for n in group) > 1:
            yield group
        producers = filter(None, (value.producer() for value in sources))
        node = max(producers, key=order.__getitem__, default=None)
        if len(group) == _MOST_NODES:
            return
