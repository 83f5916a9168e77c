"""Tidies a graph in which function bodies have replaced fused nodes.

Each body transposes its data to channels-first and back, and spells activations in parts. Here the
graph gets back the form that exporters write, which the passes and the trainer know.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import (
    hand_over,
    is_standard,
    operand,
    operands,
    optional,
    remove_dead,
    remove_unused_constants,
    set_attributes,
)
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import Role
from ortgrad.opset.core.shapes import is_single, moves_nothing, shape_of, to_first, to_last
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of, record_of
from ortgrad.opset.core.traits import Trait

_RANKS = range(3, 6)
_PER_AXIS_PORTS = ("x_shape", "scales", "sizes")


def tidy_bodies(model: ir.Model) -> None:
    """Shapes must have been inferred, and must be inferred again afterwards."""
    graph, sinker = model.graph, _TransposeSinker(Names(model))
    for node in graph:
        _restore_clamp(node)
        _restore_sigmoid(node)
        _restore_mean(node)
    remove_dead(list(graph))
    for node in list(graph):
        sinker.visit(node)
    remove_dead(list(graph))
    remove_unused_constants(graph.initializers.values())


def _scalar(value: ir.Value | None) -> float | None:
    is_scalar = value is not None and value.dtype == FLOAT32 and shape_of(value) == ()
    array = fold_value(value) if value is not None and is_scalar else None
    return None if array is None else float(array)


def _source(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if is_standard(node, op_type) else None


def _become(node: ir.Node, op_type: str, *inputs: ir.Value) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def _restore_clamp(node: ir.Node) -> None:
    """Where(y < c, c, y) → Max(y, c), which is Relu for c = 0. Likewise for Min."""
    if not is_standard(node, "Where") or len(operands(node)) != 3:
        return
    test, bound, y = operands(node)
    source, limit = _source(test, "Less") or _source(test, "Greater"), _scalar(bound)
    if source is None or tuple(source.inputs) != (y, bound) or limit is None or np.isnan(limit):
        return
    if source.op_type == "Greater":
        _become(node, "Min", y, bound)
    elif limit == 0:
        _become(node, "Relu", y)
    else:
        _become(node, "Max", y, bound)


def _restore_sigmoid(node: ir.Node) -> None:
    """1 / (Exp(-x) + 1) → Sigmoid(x). The gradient of the parts is NaN where Exp overflows."""
    if not is_standard(node, "Div") or _scalar(optional(node, 0)) != 1:
        return
    add = _source(optional(node, 1), "Add")
    power = _source(optional(add, 0), "Exp") if add and _scalar(optional(add, 1)) == 1 else None
    if power and (negation := _source(optional(power, 0), "Neg")):
        _become(node, "Sigmoid", operand(negation, 0))


def _restore_mean(node: ir.Node) -> None:
    """ReduceSum(x) / (Size(x) / Max(Size(the sum), 1)) → ReduceMean(x), along constant axes."""
    total = _source(optional(node, 0), "ReduceSum") if is_standard(node, "Div") else None
    count = _source(optional(node, 1), "Cast")
    ratio = _source(optional(count, 0), "Div") if count else None
    if total is None or ratio is None or total.attributes.get_int("noop_with_empty_axes"):
        return
    terms, at_least = _source(optional(ratio, 0), "Size"), _source(optional(ratio, 1), "Max")
    if terms is None or at_least is None or len(operands(at_least)) != 2:
        return
    sums, one = _source(at_least.inputs[0], "Size"), fold_value(operand(at_least, 1))
    same = sums and sums.inputs[0] is total.outputs[0] and terms.inputs[0] is total.inputs[0]
    sizes = shape_of(operand(total, 0))
    if same and one is not None and one.tolist() == 1 and sizes is not None and 0 not in sizes:
        _become(node, "ReduceMean", *operands(total))
        set_attributes(node, keepdims=total.attributes.get_int("keepdims", 1))


class _TransposeSinker:
    """Moves each Transpose to channels-last behind its users, until it meets its inverse."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._first: dict[ir.Value, ir.Value] = {}  # The source of each such Transpose's result.

    def visit(self, node: ir.Node) -> None:
        """Nodes must be visited in order."""
        if is_standard(node, "Transpose"):
            self._cancel(node)
            return
        moved = next((value for value in operands(node) if value in self._first), None)
        if moved is None or not all(value.name for value in node.outputs[:1]):
            return
        op, rank, traits = Builder(node, self._names), _rank(moved), record_of(node).traits
        if Trait.ELEMENTWISE in traits and Trait.QUANTIZED not in traits:
            self._elementwise(op, node, rank)
        elif Trait.KEEPS_AXES in traits and "axis" in node.attributes:
            axis = node.attributes.get_int("axis", 0)
            data = [i for i, value in enumerate(node.inputs) if _rank(value) == rank]
            set_attributes(node, axis=to_last(rank)[axis])
            self._move(op, node, data, list(node.outputs), rank)
        elif moved is not node.inputs[0]:
            return
        elif Trait.REDUCES in traits:
            self._reduction(op, node, rank)
        elif is_standard(node, "Size") or _ignores_layout(node, rank):
            node.replace_input_with(0, self._first[moved])
        elif not has_trait(node, Trait.CONTRACTS):
            self._ours(op, node, rank)

    def _cancel(self, node: ir.Node) -> None:
        x, y = operand(node, 0), node.outputs[0]
        order = list(attributes_of(node).get("perm", ()))
        if x in self._first and order == to_first(len(order)):
            if not y.is_graph_output():
                y.replace_all_uses_with(self._first[x])
            _become(node, "Identity", self._first[x])
        elif _rank(y) in _RANKS and order == to_last(_rank(y)):
            self._first[y] = x

    def _elementwise(self, op: Builder, node: ir.Node, rank: int) -> None:
        if all(0 <= _rank(value) <= rank for value in operands(node)):
            data = [i for i, v in enumerate(node.inputs) if v and not is_single(shape_of(v))]
            self._move(op, node, data, list(node.outputs), rank)

    def _reduction(self, op: Builder, node: ir.Node, rank: int) -> None:
        given = optional(node, 1)
        axes = None if given is None else fold_value(given)
        if axes is None or axes.size == 0:
            return
        moved = [to_last(rank)[axis] for axis in axes.ravel().tolist()]
        rest = [axis for axis in to_last(rank) if axis not in moved]
        keeps = node.attributes.get_int("keepdims", 1)
        if keeps or rest == sorted(rest):
            node.replace_input_with(1, op.value(moved))
            self._move(op, node, [0], list(node.outputs) if keeps else [], rank)

    def _ours(self, op: Builder, node: ir.Node, rank: int) -> None:
        operator = operator_of(node)
        if operator is None or any(port.name == "W" for port in operator.inputs):
            return
        if any(attribute.name == "channels_last" for attribute in operator.attributes):
            if not node.attributes.get_int("channels_last") or "kernel_shape" in node.attributes:
                return
            set_attributes(node, channels_last=0)
        given = [(i, port) for i, port in enumerate(operator.inputs) if optional(node, i)]
        for index, port in given:
            if port.name in _PER_AXIS_PORTS:
                node.replace_input_with(index, op("Gather", node.inputs[index], to_first(rank)))
        made = zip(operator.outputs, node.outputs, strict=False)
        results = [value for port, value in made if port.role is Role.DATA]
        self._move(op, node, [i for i, port in given if port.role is Role.DATA], results, rank)

    def _move(
        self, op: Builder, node: ir.Node, ports: list[int], results: list[ir.Value], rank: int
    ) -> None:
        """Lets a node read these ports channels-first, and transposes these results back."""
        for index in ports:
            value = operand(node, index)
            if (missing := rank - _rank(value)) > 0:
                value = op("Unsqueeze", value, list(range(missing)))
            first = self._first.get(value) or op.transpose(value, to_first(rank))
            node.replace_input_with(index, first)
        for result in results:
            if result.name and _rank(result) == rank:
                hand_over(result, last := ir.Value())
                result.name, result.shape = self._names.fresh(f"{last.name}/channels_first"), None
                name, order = self._names.fresh(f"{node.name}/Transpose"), {"perm": to_last(rank)}
                node.append(ir.node("Transpose", [result], order, outputs=[last], name=name))
                self._first[last] = result


def _ignores_layout(node: ir.Node, rank: int) -> bool:
    """Whether it is a Reshape to given sizes, of data that lies the same way in both layouts."""
    sizes = fold_value(operand(node, 1)) if is_standard(node, "Reshape") else None
    shape = shape_of(operand(node, 0)) or ()
    return sizes is not None and bool(sizes[1:].all()) and moves_nothing(shape, to_first(rank))


def _rank(value: ir.Value | None) -> int:
    """Returns -1 if it is unknown."""
    shape = None if value is None else shape_of(value)
    return -1 if shape is None else len(shape)
