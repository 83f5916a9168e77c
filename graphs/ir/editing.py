"""Reads and changes the structure of a graph, and removes the code that a change leaves dead."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.opset.core.builder import as_attributes
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.table import operator_of, read_inputs, subgraphs_of

_NOTED_USES = "ortgrad.noted_uses"
_FEW_USES = 32
_Item = TypeVar("_Item", ir.Node, ir.Value)


def is_standard(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain == ""


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def captured(node: ir.Node) -> Iterator[ir.Value]:
    """Yields every value that the node's subgraphs read, their own among them."""
    for graph in subgraphs_of(node):
        yield from graph.outputs
    for inner in _inner_nodes(node):
        yield from operands(inner)


def reads(node: ir.Node) -> list[ir.Value]:
    """Returns the node's inputs, and whatever its subgraphs read from outside."""
    inner = {each for graph in subgraphs_of(node) for each in (graph, *graph.subgraphs())}
    return [*operands(node), *(value for value in captured(node) if value.graph not in inner)]


def reachable(
    starts: Iterable[_Item | None], step: Callable[[_Item], Iterable[_Item | None]]
) -> set[_Item]:
    """Returns `starts`, and all that any number of steps lead to from them."""
    found = set(pending := list(filter(None, starts)))
    while pending:
        new = set(filter(None, step(pending.pop()))) - found
        found |= new
        pending += new
    return found


def _inner_nodes(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes of its subgraphs, at any depth."""
    return [inner for graph in subgraphs_of(node) for inner in graph.all_nodes()]


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Returns the inputs that have no default, so that every run must feed them."""
    return [value for value in graph.inputs if not value.is_initializer()]


def input_dependent(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that depend on the elements of a fed input, and not only on its shape."""
    found = set(fed_inputs(graph))
    found.update(*(body.inputs for body in graph.subgraphs()))
    for node in graph.all_nodes():
        if not found.isdisjoint([*read_inputs(node), *captured(node)]):
            found.update(node.outputs)
    return found


def is_discrete(value: ir.Value) -> bool:
    return value.dtype is not None and not value.dtype.is_floating_point()


def is_constant(value: ir.Value) -> bool:
    """Whether the value is an initializer that no feed can replace."""
    return value.is_initializer() and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or not is_constant(value) or value.const_value is None:
        return None
    return None if value.dtype == ir.DataType.STRING else tensor_array(value.const_value)


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or _count_uses(value, 1) > 0


def has_one_use(value: ir.Value) -> bool:
    return _count_uses(value, 2) == 1


def _count_uses(value: ir.Value, enough: int) -> int:
    """Counts how often nodes read the value, but may stop at `enough`.

    `uses()` copies them all, so to call it once for each user would take quadratic time. A long
    list is therefore kept, and is copied again only when too few of its entries still hold.
    """
    noted = value.meta[_NOTED_USES] if _NOTED_USES in value.meta else []  # noqa: SIM401
    valid = 0
    while valid < enough <= len(noted):
        node, index = noted[-1 - valid]
        if optional(node, index) is value:
            valid += 1
        else:
            del noted[-1 - valid]
    if valid == enough:
        return valid
    if len(uses := value.uses()) > _FEW_USES:
        value.meta[_NOTED_USES] = list(uses)
    return len(uses)


def set_attributes(node: ir.Node, /, **attributes: Any) -> None:
    for attribute in as_attributes(attributes):
        node.attributes.add(attribute)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Sets an input, also beyond the last one, and removes what only the old input needed."""
    old = optional(node, index)
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)
    if old is not None:
        discard(old.producer())


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """Gives `new` the name, type, shape and users of `old`, and any place among the outputs."""
    new.name, new.type, new.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def substitute(node: ir.Node, results: Iterable[ir.Value], helpers: Sequence[ir.Node] = ()) -> None:
    """Removes a node. Each result takes the name, type, shape and users of a named output.

    `helpers` are the nodes that were built for the results. Those that nothing needs go too.
    """
    for output, result in zip([each for each in node.outputs if each.name], results, strict=False):
        hand_over(output, result)
    remove_dead([*helpers, node])


def discard(node: ir.Node | None) -> None:
    """Removes the node if nothing uses it, and then whatever only it used."""
    if node is not None:
        remove_dead([node], upstream=True)


def remove_dead(
    nodes: Iterable[ir.Node], keep: Container[ir.Value] = (), *, upstream: bool = False
) -> None:
    """Dead-code elimination: removes those of the nodes whose results nothing needs.

    A result is needed by a remaining node, as a graph's output, or if it is in `keep`. The nodes
    must be in order. With `upstream`, the other nodes that only they used are removed too.

    onnx-ir's own pass does not serve. It copies the graph's outputs for each node that it removes,
    and it drops a Dropout's unused mask, after which ORT drops the Dropout.
    """
    pending: list[ir.Node | None] = list(nodes)
    dead: dict[ir.Graph, set[ir.Node]] = collections.defaultdict(set)
    while pending:
        node = pending.pop()
        if node is None or node.graph is None or not node.outputs or node in dead[node.graph]:
            continue
        if any(is_used(value) or value in keep for value in node.outputs):
            continue
        dead[node.graph].add(node)
        for reader in (node, *_inner_nodes(node)) if node.attributes else (node,):
            if upstream:
                pending += [value.producer() for value in operands(reader)]
            for index, value in enumerate(reader.inputs):
                if value is not None:
                    reader.replace_input_with(index, None)
    for graph, removed in dead.items():
        if removed:
            graph.remove(removed)


def omit_unused_outputs(nodes: Iterable[ir.Node], keep: Container[ir.Value] = ()) -> None:
    """Spares our operators the optional outputs that nothing needs."""
    for node in nodes:
        operator = operator_of(node)
        for port, value in zip(operator.outputs if operator else (), node.outputs, strict=False):
            if port.optional and not is_used(value) and value not in keep:
                value.name, value.type, value.shape = "", None, None


def remove_unused_constants(values: Iterable[ir.Value]) -> None:
    """Removes those of the values that are constant initializers, if nothing needs them."""
    for value in list(values):
        if value.graph is not None and is_constant(value) and not is_used(value):
            del value.graph.initializers[value.name or ""]
