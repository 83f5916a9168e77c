"""Scheduling: orders the nodes so that tensors die early. ORT's priority-based order follows it.

The order stays, except that weight gradients, updates and losses run as soon as they can. They end
the life of an activation or a gradient, and nothing large comes of them.
"""

import heapq
from collections.abc import Iterator

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands, reachable
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.operator import Role
from ortgrad.opset.core.table import operator_of


class Scheduling(Pass):
    """Visits the nodes in their new order, and moves each to the end of the graph."""

    def order(self) -> Iterator[ir.Node]:
        nodes = list(self.editor.graph)
        sources = {
            node: {producer for value in operands(node) if (producer := value.producer())}
            for node in nodes
        }
        users: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
        for node in nodes:
            for source in sources[node]:
                users[source].append(node)

        later = reachable((node for node in nodes if _makes_activation(node)), sources.__getitem__)
        keys = {node: (node in later, place) for place, node in enumerate(nodes)}
        ready = sorted(keys[node] for node in nodes if not sources[node])
        while ready:
            yield (node := nodes[heapq.heappop(ready)[1]])
            for user in users[node]:
                sources[user].remove(node)
                if not sources[user]:
                    heapq.heappush(ready, keys[user])

    def matches(self, node: ir.Node) -> bool:
        return True

    def rewrite(self, node: ir.Node) -> None:
        self.editor.graph.append(node)


def _makes_activation(node: ir.Node) -> bool:
    operator = operator_of(node)
    return operator is not None and operator.outputs[0].role is Role.DATA
