"""Elementwise fusion: h(g(f(x))) → Pointwise(x), and Reduce(g(f(x))) → Reduce(x), with a program.

The steps are divided into groups that each become one node. A node's depth counts the edges, on
its longest way to an output, that cannot lie inside a group. Connected steps of one depth make a
group. A path that leaves a group loses depth, so it never returns, and each step runs as late as it
can: beside the gradient that needs it, for instance.
"""

import collections

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands
from ortgrad.graphs.ir.editor import Editor
from ortgrad.graphs.passes.base import Pass, Places
from ortgrad.graphs.passes.components import components
from ortgrad.graphs.passes.fuse.programs import MOST_MEMBERS, ScalarLists, is_scalar, write_program
from ortgrad.opset.core.shapes import Shape
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pointwise.operators import REDUCE
from ortgrad.opset.pointwise.program import MOST_INPUTS, MOST_RESULTS, Program

Group = list[ir.Node]


class ElementwiseFusion(Pass):
    """Matches the last node of each group."""

    def __init__(self, editor: Editor) -> None:
        super().__init__(editor)
        groups = [
            part for whole in connected_steps(editor) for part in _within_limits(editor, whole)
        ]
        groups += [[node] for node in editor.graph if _is_plain_reduce(node)]
        places = Places(editor.graph)
        groups.sort(key=lambda group: places[group[-1]])
        merged = (sorted(each, key=places.__getitem__) for each in _with_sole_users(editor, groups))
        self._scalar_lists: ScalarLists = {}
        self._groups = {group[-1]: group for group in merged if group[0].domain == STEP}

    def matches(self, node: ir.Node) -> bool:
        return node in self._groups

    def rewrite(self, node: ir.Node) -> None:
        write_program(self.editor.builder(node), self._groups[node], self._scalar_lists)


def _is_plain_reduce(node: ir.Node) -> bool:
    if operator_of(node) is not REDUCE or any(node.inputs[1 : MOST_INPUTS + 1]):
        return False
    return Program.of(attributes_of(node)).steps == Program.identity().steps


def connected_steps(editor: Editor) -> list[Group]:
    """Returns the groups of steps, before any is cut or merged."""
    depths: dict[ir.Node, int] = collections.defaultdict(int)
    edges = []
    for node in reversed(editor.graph):
        for value in operands(node):
            if (producer := value.producer()) is None:
                continue
            joins = node.domain == producer.domain == STEP
            joins = joins and editor.same_shape(value, node.outputs[0])
            depths[producer] = max(depths[producer], depths[node] + (not joins))
            edges += [(producer, node)] * joins
    steps = [node for node in editor.graph if node.domain == STEP]
    return components(steps, (edge for edge in edges if depths[edge[0]] == depths[edge[1]]))


def _within_limits(editor: Editor, steps: Group) -> list[Group]:
    """Cuts a group into runs, each as long as a program allows."""
    parts, start = [], 0
    while start < len(steps):
        tensors: set[ir.Value] = set()
        waiting: dict[ir.Value, int] = {}  # The uses of each result that lie beyond the run.
        length = 1
        for count, step in enumerate(steps[start : start + MOST_MEMBERS], 1):
            for value in operands(step):
                if value in waiting:
                    waiting[value] -= 1
                elif not is_scalar(editor, value, step):
                    tensors.add(value)
            waiting[step.outputs[0]] = len(step.outputs[0].uses())
            if len(tensors) > MOST_INPUTS:
                break
            if sum(map(bool, waiting.values())) <= MOST_RESULTS:
                length = count
        parts.append(steps[start : start + length])
        start += length
    return parts


def _with_sole_users(editor: Editor, groups: list[Group]) -> list[Group]:
    """Moves a group into the only one that reads it, unless it would run at a larger size there."""
    owners = {node: group for group in groups for node in group}
    shapes = {id(group): _working_shape(editor, group[-1]) for group in groups}
    for group in groups:
        if group[0].domain != STEP or any(node.domain != STEP for node in group):
            continue
        users = [owners.get(use.node) for node in group for use in node.outputs[0].uses()]
        target, *others = (user for user in users if user is not group)
        if target is None or any(other is not target for other in others):
            continue
        if _alike(shapes[id(group)], shapes[id(target)]) and _fits(editor, group + target):
            owners.update(dict.fromkeys(group, target))
            target += group
            group.clear()
    return [group for group in groups if group]


def _working_shape(editor: Editor, node: ir.Node) -> Shape | None:
    return editor.shape(node.outputs[0] if node.domain == STEP else operands(node)[0])


def _alike(first: Shape | None, second: Shape | None) -> bool:
    """Whether the shapes are equal, unless a size that is not fixed should turn out to be 1."""
    if first is None or second is None or len(first) != len(second):
        return False
    return all((a == 1) == (b == 1) for a, b in zip(first, second, strict=True))


def _fits(editor: Editor, members: Group) -> bool:
    inner = {node.outputs[0] for node in members}
    tensors = {
        value
        for node in members
        for value in operands(node)
        if value not in inner and not is_scalar(editor, value, node)
    }
    return len(members) <= MOST_MEMBERS and len(tensors) <= MOST_INPUTS
