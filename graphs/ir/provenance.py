"""What the passes record about their work, in terms of the converted model that they began with.

A node knows which of that model's nodes it works for, and which roundings it adds to theirs. Each
output knows which of that model's tensors it holds, and in which layout. `validate` reads these
records, and matches no patterns of its own. They stay in memory, and survive `copy_model`.
"""

import dataclasses
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.opset.core.numerics import Array

_PROVENANCE = "ortgrad.provenance"
_ORIGINAL = "ortgrad.original"


class Rounded(enum.Enum):
    """What a rewritten convolution rounds, where the original did not."""

    FILTER = "a filter that was computed from the original"
    PARTIAL_SUMS = "the sum after each part of the input channels"


class AddedRounding(NamedTuple):
    what: Rounded
    origins: tuple[str, ...]  # The convolution, and whatever had been fused with it by then.
    cuts: tuple[int, ...] = ()  # The input channels at which a new partial sum starts.


class Original(NamedTuple):
    """The tensor of the converted model that a value holds."""

    name: str
    channels_last: bool = False  # Whether its channel axis has been moved to the end.


@dataclasses.dataclass
class _Provenance:
    """Both fields are ordered sets."""

    origins: dict[str, None]
    roundings: dict[AddedRounding, None]


def _provenance(node: ir.Node) -> _Provenance:
    """A node that no pass has touched stands for itself."""
    if _PROVENANCE in node.meta:
        recorded: _Provenance = node.meta[_PROVENANCE]
        return recorded
    return _Provenance({node.name or "": None}, {})


def origins(node: ir.Node) -> tuple[str, ...]:
    """Returns the names of the converted model's nodes whose work this node does or shares."""
    return tuple(_provenance(node).origins)


def added_roundings(node: ir.Node) -> tuple[AddedRounding, ...]:
    return tuple(_provenance(node).roundings)


def set_origins(node: ir.Node, sources: Iterable[ir.Node]) -> None:
    """Records that a new node does the work of these."""
    node.meta[_PROVENANCE] = _Provenance({}, {})
    add_origins(node, sources)


def add_origins(node: ir.Node, sources: Iterable[ir.Node]) -> None:
    """Records that a node now does the work of these too."""
    node.meta[_PROVENANCE] = own = _provenance(node)
    for source in map(_provenance, sources):
        own.origins.update(source.origins)
        own.roundings.update(source.roundings)


def add_rounding(node: ir.Node, what: Rounded, cuts: Sequence[int] = ()) -> None:
    """Records a rounding on a convolution. The nodes that replace it inherit the record."""
    node.meta[_PROVENANCE] = own = _provenance(node)
    own.roundings[AddedRounding(what, tuple(own.origins), tuple(cuts))] = None


def original(value: ir.Value) -> Original | None:
    """Returns None for a value that is only a step on the way."""
    return value.meta[_ORIGINAL] if _ORIGINAL in value.meta else None  # noqa: SIM401


def set_original(value: ir.Value, tensor: Original | None) -> None:
    """A pass that changes what a value holds must call this."""
    value.meta[_ORIGINAL] = tensor


def roundings_by_origin(
    converted: ir.Model, optimized: ir.Model
) -> dict[ir.Node, list[AddedRounding]]:
    """Returns the roundings that the passes added, for each node that they concern."""
    nodes = {node.name: node for node in converted.graph}
    found: dict[ir.Node, list[AddedRounding]] = {}
    for rounding in dict.fromkeys(r for node in optimized.graph for r in added_roundings(node)):
        for name in filter(nodes.__contains__, rounding.origins):
            found.setdefault(nodes[name], []).append(rounding)
    return found


def original_tensors(optimized: ir.Model, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the converted model's tensors among those of a run, in its names and layout."""
    graph = optimized.graph
    found = {v.name: tensors[v.name] for v in graph.inputs if v.name and v.name in tensors}
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        if value.name and value.name in tensors and (tensor := original(value)):
            if not tensor.channels_last:
                found[tensor.name] = tensors[value.name]
            elif tensor.name not in found:
                found[tensor.name] = np.moveaxis(tensors[value.name], -1, 1)
    return found


def mark_originals(graph: ir.Graph) -> None:
    """Records that each computed value holds itself, before any pass has run."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name:
                set_original(value, Original(value.name))
