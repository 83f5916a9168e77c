"""The shape analysis of the nodes that run subgraphs.

What a loop carries is first assumed to keep its shape. Each size that a trip does not give back is
then dropped, and the body is analysed again, so the sizes that remain hold in every trip.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortgrad.opset.core.shapes import Dim, ValueInfo
from ortgrad.opset.core.table import attributes_of, has_trait, subgraphs_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.shape_rules import MALFORMED

# Analyses a subgraph for what is known of its first inputs, and returns that of its outputs.
Analyse = Callable[[ir.Graph, Sequence[ValueInfo]], list[ValueInfo]]

_FIRST_OPSET_WITHOUT_SCAN_BATCH = 9


def through_subgraphs(
    node: ir.Node, inputs: Sequence[ValueInfo | None], opset: int, analyse: Analyse
) -> list[ValueInfo]:
    """Analyses all the node's subgraphs, and returns what is known of its outputs."""
    given, attributes = [each or ValueInfo() for each in inputs], attributes_of(node)
    try:
        if has_trait(node, Trait.BRANCHES):
            yes, no = (analyse(attributes[name], ()) for name in ("then_branch", "else_branch"))
            _share_container_types(node.outputs, attributes["then_branch"].outputs)
            taken = {(True,): (yes, yes), (False,): (no, no)}.get(given[0].values or (), (yes, no))
            return list(map(_either, *taken))
        if node.domain == "" and node.op_type == "Loop":
            _share_container_types(attributes["body"].inputs, node.inputs)
            found = _loop(attributes["body"], given, analyse)
            _share_container_types(node.outputs, attributes["body"].outputs[1:])
            return found
        if (
            node.domain == ""
            and node.op_type == "Scan"
            and opset >= _FIRST_OPSET_WITHOUT_SCAN_BATCH
        ):
            return _scan(node, given, analyse)
    except MALFORMED:
        pass  # ORT will say what is wrong with the node.
    results = [analyse(body, ()) for body in subgraphs_of(node)]
    if not has_trait(node, Trait.REPEATS):
        return []
    if node.op_type == "SequenceMap":
        for value, each in zip(node.outputs, results[0], strict=False):
            if value.type is None and each.dtype is not None:
                value.type = ir.SequenceType(ir.TensorType(each.dtype))
        return []
    return [ValueInfo(each.dtype) for each in results[0][-len(node.outputs) :]]


def _share_container_types(values: Sequence[ir.Value], like: Sequence[ir.Value | None]) -> None:
    """Types the sequences and optional values, of which a `ValueInfo` says nothing."""
    for value, other in zip(values, like, strict=False):
        if value.type is None and other and not isinstance(other.type, ir.TensorType):
            value.type = other.type


def _loop(body: ir.Graph, inputs: Sequence[ValueInfo], analyse: Analyse) -> list[ValueInfo]:
    counters = [ValueInfo(ir.DataType.INT64), ValueInfo(ir.DataType.BOOL)]
    state, stacks = _invariants(
        inputs[2 : len(body.inputs)], lambda state: analyse(body, [*counters, *state])[1:]
    )
    # After no trip at all, a dynamic size of a stack is zero.
    sizes = (s.shape and tuple(n if isinstance(n, int) else None for n in s.shape) for s in stacks)
    fixed = (ValueInfo(each.dtype, shape) for each, shape in zip(stacks, sizes, strict=True))
    return state + [_stacked(each, 0, None) for each in fixed]


def _scan(node: ir.Node, inputs: Sequence[ValueInfo], analyse: Analyse) -> list[ValueInfo]:
    attributes = attributes_of(node)
    body, scanned = attributes["body"], attributes["num_scan_inputs"]
    count, length = len(body.inputs) - scanned, None
    slices, axes = [], attributes.get("scan_input_axes") or [0] * scanned
    for each, axis in zip(inputs[count:], axes, strict=False):
        sizes = None if each.shape is None else list(each.shape)
        if sizes is not None:
            size = sizes.pop(axis)
            length = size if length is None else length
        slices.append(ValueInfo(each.dtype, None if sizes is None else tuple(sizes)))
    state, stacks = _invariants(inputs[:count], lambda state: analyse(body, [*state, *slices]))
    axes = attributes.get("scan_output_axes") or [0] * len(stacks)
    return state + [_stacked(each, axis, length) for each, axis in zip(stacks, axes, strict=True)]


def _invariants(
    first: Sequence[ValueInfo], trip: Callable[[Sequence[ValueInfo]], list[ValueInfo]]
) -> tuple[list[ValueInfo], list[ValueInfo]]:
    """Returns what holds of the state in every trip, and of the other results of one."""
    state = [ValueInfo(each.dtype, each.shape) for each in first]
    while True:
        results = trip(state)
        kept = [_either(old, results[index]) for index, old in enumerate(state)]
        if kept == state:
            return state, results[len(state) :]
        state = kept


def _stacked(step: ValueInfo, axis: int, length: Dim) -> ValueInfo:
    if step.shape is None:
        return ValueInfo(step.dtype)
    axis = range(len(step.shape) + 1)[axis]
    return ValueInfo(step.dtype, (*step.shape[:axis], length, *step.shape[axis:]))


def _either(first: ValueInfo, second: ValueInfo) -> ValueInfo:
    """Returns what holds of a value whichever of the two it is."""
    dtype = first.dtype or second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return ValueInfo(dtype)
    pairs = zip(first.shape, second.shape, strict=True)
    return ValueInfo(dtype, tuple(a if a == b else None for a, b in pairs))
