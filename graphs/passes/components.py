"""Finds the sets of nodes that some edges connect."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir


def components(
    nodes: Sequence[ir.Node], edges: Iterable[tuple[ir.Node, ir.Node]]
) -> list[list[ir.Node]]:
    """Returns the connected components, by union-find. Each keeps the order of `nodes`."""
    leaders = {node: node for node in nodes}

    def leader(node: ir.Node) -> ir.Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for first, second in edges:
        leaders[leader(second)] = leader(first)
    members: dict[ir.Node, list[ir.Node]] = {}
    for node in nodes:
        members.setdefault(leader(node), []).append(node)
    return list(members.values())
