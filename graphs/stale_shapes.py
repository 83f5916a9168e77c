"""Drops the shapes that a file still declares after someone edited the sizes of its inputs.

ORT overrules such a shape for its own nodes, but takes it as true for ours, and so would a
gradient: that of a mean would divide by the old count.
"""

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from ortgrad.graphs.onnx_tools import infer_once
from ortgrad.opset.errors import InputError
from ortgrad.opset.shapes import shape_of

Shapes = Mapping[ir.Value, ir.Shape | None]

# Networks can halve it many times, and hardly any was exported at this size.
_TRIAL_SIZE = 31 * 64


def drop_stale_shapes(model: ir.Model) -> None:
    """If inference contradicts a declared shape, trust none of those that the nodes produce."""
    declared = {value: value.shape for node in model.graph.all_nodes() for value in node.outputs}
    inferred = _inferred(model, declared, follow_lists=True)
    stale = _contradicted(declared, inferred)
    if not stale and any(_adds_sizes(shape, inferred[value]) for value, shape in declared.items()):
        stale = _contradicted(declared, _at_trial_size(model, declared))
    for value, shape in declared.items():
        if not value.is_graph_output():
            value.shape = None if stale else shape
        else:
            value.shape = _confirmed(shape, inferred[value]) if value in stale else shape


def _inferred(model: ir.Model, values: Shapes, *, follow_lists: bool) -> Shapes:
    for value in values:
        value.shape = None
    infer_once(model, follow_lists=follow_lists)
    return {value: value.shape for value in values}


def _at_trial_size(model: ir.Model, values: Shapes) -> Shapes:
    """Shows the sizes that follow a dynamic input, unless the model refuses the trial size."""
    inputs = {value: value.shape for value in model.graph.inputs if value.shape is not None}
    for value in inputs:
        value.shape = ir.Shape(n if _is_fixed(n) else _TRIAL_SIZE for n in shape_of(value) or ())
    found: Shapes = dict.fromkeys(values)
    with contextlib.suppress(InputError):
        # To follow lists, ONNX spells out every vector, and these may be huge.
        found = _inferred(model, values, follow_lists=False)
    for value, shape in inputs.items():
        value.shape = shape
    return found


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size >= 0


def _adds_sizes(declared: ir.Shape | None, inferred: ir.Shape | None) -> bool:
    pairs = zip(declared or (), inferred or (), strict=False)
    return any(_is_fixed(claim) and not _is_fixed(found) for claim, found in pairs)


def _contradicted(declared: Shapes, inferred: Shapes) -> set[ir.Value]:
    return {value for value, shape in declared.items() if _contradict(shape, inferred[value])}


def _contradict(first: ir.Shape | None, second: ir.Shape | None) -> bool:
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        _is_fixed(a) and _is_fixed(b) and a != b for a, b in zip(first, second, strict=True)
    )


def _confirmed(declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    if declared is None or inferred is None:
        return None
    if len(declared) != len(inferred):
        return ir.Shape([None] * len(inferred))
    pairs = zip(declared, inferred, strict=True)
    return ir.Shape(None if _is_fixed(a) and a != b else a for a, b in pairs)
