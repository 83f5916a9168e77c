"""Orders the nodes so that tensors die early. ORT's priority-based order follows the result."""

import heapq

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, operands
from ortgrad.opset.operator import Role
from ortgrad.opset.table import operator_of


def schedule(editor: Editor) -> None:
    """Keep the order, except that weight gradients, updates and losses run as soon as they can.

    They end the life of an activation or a gradient, and nothing large comes of them.
    """
    nodes = list(editor.graph)
    sources = {
        node: {producer for value in operands(node) if (producer := value.producer())}
        for node in nodes
    }
    users: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in sources[node]:
            users[source].append(node)

    later = _leading_to_activations(sources)
    keys = {node: (node in later, place) for place, node in enumerate(nodes)}
    ready = sorted(keys[node] for node in nodes if not sources[node])
    while ready:
        node = nodes[heapq.heappop(ready)[1]]
        editor.graph.append(node)
        for user in users[node]:
            sources[user].remove(node)
            if not sources[user]:
                heapq.heappush(ready, keys[user])


def _leading_to_activations(sources: dict[ir.Node, set[ir.Node]]) -> set[ir.Node]:
    pending = [node for node in sources if _makes_activation(node)]
    found = set(pending)
    while pending:
        new = sources[pending.pop()] - found
        found |= new
        pending += new
    return found


def _makes_activation(node: ir.Node) -> bool:
    operator = operator_of(node)
    return operator is not None and operator.outputs[0].role is Role.DATA
