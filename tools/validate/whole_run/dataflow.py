"""Finds the values and nodes of a graph that a run with random errors must treat specially."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from ortgrad.graphs.ir.editing import operands, reachable
from ortgrad.opset.core.numerics import DATA_TYPES
from ortgrad.opset.core.table import float_settings, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.tools.validate.replay.rewrites import is_frozen_norm
from ortgrad.tools.validate.replay.walk import activations, computed_from

_STEPS = Trait.COMPARES | Trait.STEPWISE
_FLOATS = (*DATA_TYPES, ir.DataType.DOUBLE)


def settings(graph: ir.Graph) -> set[ir.Value]:
    """Returns the floats that set a size or a rate.

    They get no random error, because every runtime computes them alike, in float32.
    """

    def read_as_settings(node: ir.Node) -> Iterable[ir.Value | None]:
        return (
            node.inputs
            if node.op_type == "Range" or _makes_integers(node)
            else float_settings(node)
        )

    varying = activations(graph)
    return _upstream(graph, lambda node: (v for v in read_as_settings(node) if v not in varying))


def decisive(graph: ir.Graph) -> set[ir.Value]:
    """Returns the values that lead to a comparison, or to another step function."""
    return _upstream(
        graph, lambda node: node.inputs if has_trait(node, _STEPS) or _makes_integers(node) else ()
    )


def divisor(node: ir.Node) -> ir.Value | None:
    """Returns the input that makes the node's result unbounded as it nears zero, if it has one."""
    index = record_of(node).pole
    return None if index is None else node.inputs[index]


def may_fold_into_filter(conv: ir.Node) -> bool:
    """Returns whether another runtime may have folded a neighbouring node into the filter.

    That neighbour is a batch norm with constant statistics after the convolution, or an upsampling
    before it. Such a runtime keeps no record of what it did, so the graph has to tell.
    """
    after = _neighbours(conv, ir.Node.successors)
    before = _neighbours(conv, lambda node: [v.producer() for v in operands(node)])
    return any(map(is_frozen_norm, after)) or any(has_trait(n, Trait.RESIZES) for n in before)


def _neighbours(
    start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node | None]]
) -> set[ir.Node]:
    """Returns the next nodes in one direction, also beyond those that only pass data on."""
    passes_on = Trait.CASTS | Trait.MOVES_DATA
    return reachable(step(start), lambda node: step(node) if has_trait(node, passes_on) else ())


def _makes_integers(node: ir.Node) -> bool:
    return has_trait(node, Trait.CASTS) and node.outputs[0].dtype not in _FLOATS


def _upstream(
    graph: ir.Graph, starts: Callable[[ir.Node], Iterable[ir.Value | None]]
) -> set[ir.Value]:
    """Returns the values that `starts` gives for any node, and all that they are computed from."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [] if node is None or record_of(node).reads == 0 else computed_from(node)

    return reachable((value for node in graph.all_nodes() for value in starts(node)), sources)
