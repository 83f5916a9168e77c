"""Makes what subgraphs hold reachable from the main graph: names, weights, tensors and branches."""

import collections
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import hand_over, operand, remove_dead
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.table import has_trait, subgraphs_of
from ortgrad.opset.core.traits import Trait


def make_names_unique(model: ir.Model) -> None:
    """Renames the nodes and values of subgraphs whose name is also used in another graph.

    The first node or initializer keeps its name. No computed value does, because a tensor of that
    name in a trace could belong to any of them.
    """
    names, nodes, values = Names(model), set[str | None](), set[str | None]()
    uses = collections.Counter(value.name for n in model.graph.all_nodes() for value in n.outputs)
    values.update(name for name, count in uses.items() if count > 1)
    for graph in model.graphs():
        outputs = [value for node in graph for value in node.outputs if value.name]
        held = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *outputs])
        for items, seen in ((graph, nodes), (held, values)):
            for item in items:
                if item.name in seen and graph is not model.graph:
                    item.name = names.fresh(item.name or "")
                seen.add(item.name)


def lift_initializers(model: ir.Model) -> None:
    """Moves the initializers of all subgraphs into the main graph, where they can be trained."""
    make_names_unique(model)
    names = Names(model)
    for graph in model.graph.subgraphs():
        for value in [each for each in graph.initializers.values() if not each.is_graph_input()]:
            for index in [at for at, output in enumerate(graph.outputs) if output is value]:
                graph.outputs[index] = _copy(Builder(graph, names, value.name), value)
            del graph.initializers[value.name or ""]
            model.graph.register_initializer(value)


def branch_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields the nodes that run at most once: the graph's, each after those of its branches."""
    for node in graph:
        for branch in subgraphs_of(node) if has_trait(node, Trait.BRANCHES) else ():
            yield from branch_nodes(branch)
        yield node


def inline_decided_branches(model: ir.Model) -> None:
    """Replaces each If whose condition follows from shapes and integers by the branch that runs.

    No float initializer counts as known, because training may change it.
    """
    if not any(model.graph.subgraphs()):
        return
    lift_initializers(model)
    weights = model.graph.initializers.values()
    floats = [value for value in weights if value.dtype and value.dtype.is_floating_point()]
    _inline_within(model.graph, ShapeAnalysis(model, floats), Names(model))
    infer_shapes(model)


def _inline_within(graph: ir.Graph, analysis: ShapeAnalysis, names: Names) -> None:
    for node in list(graph):
        if not has_trait(node, Trait.BRANCHES) or not any(node.inputs):
            continue
        condition = analysis.constant(operand(node, 0))
        decided = condition is not None and condition.size == 1
        taken = node.attributes.get("then_branch" if decided and condition else "else_branch")
        for branch in [taken.as_graph()] if decided and taken else subgraphs_of(node):
            _inline_within(branch, analysis, names)
        if decided and taken and len(taken.as_graph().outputs) == len(node.outputs):
            _inline(node, taken.as_graph(), names)


def _inline(node: ir.Node, branch: ir.Graph, names: Names) -> None:
    assert node.graph is not None
    inner, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    branch.remove(inner)
    node.graph.insert_before(node, inner)
    op = Builder(node, names)
    for output, result in zip(node.outputs, results, strict=True):
        hand_over(output, op("Identity", result))
    remove_dead([node], upstream=True)


class BranchExports:
    """Makes tensors of branches visible in the main graph, through new outputs of each If."""

    def __init__(self, model: ir.Model, names: Names) -> None:
        self._names, nodes = names, branch_nodes(model.graph)
        self._owners = {branch: node for node in nodes for branch in subgraphs_of(node)}

    def export(self, value: ir.Value, otherwise: ir.Value | None = None) -> ir.Value:
        """Returns a value of the main graph. If the branch does not run, that is `otherwise`.

        By default it is then an empty tensor.
        """
        rank = None if value.shape is None else len(value.shape)
        while value.graph in self._owners:
            assert value.dtype is not None
            node = self._owners[value.graph]
            for branch in subgraphs_of(node):
                op = Builder(branch, self._names, value.name)
                if source := value if branch is value.graph else otherwise:
                    branch.outputs.append(_copy(op, source))
                else:
                    branch.outputs.append(
                        op.value(np.zeros([0] * (rank or 1), value.dtype.numpy()))
                    )
                    branch.outputs[-1].type = value.type
            node.resize_outputs(len(node.outputs) + 1)
            inner, value = value, node.outputs[-1]
            value.name, value.type = self._names.fresh(inner.name or ""), inner.type
        return value


def _copy(op: Builder, value: ir.Value) -> ir.Value:
    copy = op("Identity", value)
    copy.type, copy.shape = value.type, value.shape
    return copy
