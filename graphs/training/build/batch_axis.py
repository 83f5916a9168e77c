"""Lets a model that was exported for one batch size, usually 1, train on any.

The graph is analysed twice: as the file has it, and with a dynamic batch. One walk follows the axis
that holds the examples through every node. Where a constant spells out the old batch size, it is
replaced. If any node would combine or reorder examples, or has an operand that fits only the old
batch, the batch stays fixed. Batch norm may combine them, because its statistics are meant to come
from the batch.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.autodiff.prepare import simplify_control_flow
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import captured, fed_inputs, operand
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.subgraphs import branch_nodes
from ortgrad.graphs.training.build.whole_gathers import reshape_whole_gathers
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.shapes import Dim, Shape, ValueInfo, declarable, element_count, shape_of
from ortgrad.opset.core.sizes import Integer, Size, depends_on, exact_quotient
from ortgrad.opset.core.table import (
    attributes_of,
    has_trait,
    operator_of,
    parameter_roles,
    read_inputs,
    record_of,
    subgraphs_of,
)
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import mixing
from ortgrad.opset.standard.shape_rules import MALFORMED

BATCH = "batch"

# Along an axis whose size they keep, these operators leave each position to itself.
_MIXES_NOTHING = (
    Trait.ELEMENTWISE
    | Trait.CASTS
    | Trait.REARRANGES
    | Trait.REDUCES
    | Trait.RESIZES
    | Trait.RANDOM
)
# A layer broadcasts the inputs in these roles to its result.
_BROADCAST_ROLES = ("bias", "scale", "shift")


class _ExamplesMixError(Exception):
    """A larger batch might compute something else."""


class _Place(NamedTuple):
    """Where a tensor holds the examples. Its `axis` is a merger of (outer, batch, inner)."""

    axis: int
    outer: Integer = 1
    inner: Integer = 1


def fixed_batch(model: ir.Model) -> int | None:
    """Returns the size that every input has on its first axis, if that is one number."""
    shapes = [shape_of(value) for value in fed_inputs(model.graph)]
    sizes = {shape[0] if shape and len(shape) > 1 else None for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size > 0 else None


def free_batch(model: ir.Model) -> bool:
    """Makes the first axis dynamic. Returns False, with the model used up, if that is wrong."""
    simplify_control_flow(model)
    reshape_whole_gathers(model)
    try:
        lifted = _Lifter(model).run()
    except (_ExamplesMixError, InputError):
        return False
    for value, place in lifted.items():
        first = BATCH if place == _Place(0) else None
        value.shape = value.shape and ir.Shape([first, *declarable(shape_of(value) or ())[1:]])
    return True


def _require(condition: object) -> None:
    if not condition:
        raise _ExamplesMixError


class _Lifter:
    def __init__(self, model: ir.Model) -> None:
        self._graph, self._names = model.graph, Names(model)
        self._size, self._batch = fixed_batch(model) or 1, Size.of_input()
        self._fixed, self._free = ShapeAnalysis(model), ShapeAnalysis(model)
        self._places = dict.fromkeys(fed_inputs(model.graph), _Place(0))
        self._split_an_axis = False
        for node in model.graph:
            self._fixed.infer(node)
        for value in self._places:
            shape = (self._batch, *self._old_shape(value)[1:])
            self._free.known[value] = ValueInfo(value.dtype, shape)

    def run(self) -> dict[ir.Value, _Place]:
        """Returns the place of the examples in each of the graph's inputs and outputs."""
        for node in list(branch_nodes(self._graph)):
            self._visit(node)
        edges = (*self._graph.inputs, *self._graph.outputs)
        places = {value: self._places[value] for value in edges if value in self._places}
        _require(all(place[:2] == (0, 1) for place in places.values()))
        # If an output has no axis for the batch alone, nothing confirms that a constant which split
        # the examples off a merged axis stood for the batch.
        _require(not self._split_an_axis or all(place.inner == 1 for place in places.values()))
        return places

    def _visit(self, node: ir.Node) -> None:
        if has_trait(node, Trait.BRANCHES):
            self._join_branches(node)
            return
        _require(
            not any(each in self._places or self._counts_batch(each) for each in captured(node))
        )
        carriers = [each for each in node.inputs if each and each in self._places]
        counters = [each for each in read_inputs(node) if each and self._counts_batch(each)]
        if carriers and has_trait(node, Trait.RESHAPES) and node.inputs[0] in self._places:
            self._reshape(node, carriers[0], computed=bool(counters))
            return
        if carriers:
            self._repeat_shared_operands(node, carriers[0])
            self._repeat_initial_states(node, carriers[0])
            self._free_size_list(node, carriers[0])
        elif counters and node.op_type == "Expand":
            self._shrink_zeros(node)
        self._free.infer(node)
        reads_examples = any(each in self._places for each in read_inputs(node))
        if not reads_examples and all(map(self._is_shape_arithmetic, node.outputs)):
            return
        if reads_examples or counters or any(map(self._batch_axes, node.outputs)):
            self._follow(node, [each for each in carriers if each in read_inputs(node)], counters)

    def _follow(self, node: ir.Node, carriers: list[ir.Value], counters: list[ir.Value]) -> None:
        """Checks that a node treats each example apart, and notes where its outputs hold them."""
        # The number of examples may size a tensor, but it must not enter the elements.
        sizes_output = operator_of(node) or has_trait(node, Trait.RESIZES | Trait.GENERATES)
        data = node.inputs[:1] if len(node.inputs) > 1 else ()
        _require(all(sizes_output and each not in data for each in counters))
        mixes = _mixing_rule(node)
        inputs = [each and self._free.info(each) for each in node.inputs]
        for index, value in enumerate(read_inputs(node)):
            if value is not None and value in carriers:
                try:
                    mixed = mixes(attributes_of(node), inputs, index)
                except MALFORMED as error:
                    raise _ExamplesMixError from error
                axis, rank = self._places[value].axis, len(self._old_shape(value))
                _require(axis not in mixed and axis - rank not in mixed)
        mergers = {self._places[value][1:] for value in carriers}
        for index, value in enumerate(node.outputs):
            axes = self._batch_axes(value)
            if not value.name or (index and not axes and has_trait(node, Trait.NORMALIZES)):
                continue
            # The indices that a pool gives count the cells of earlier examples too.
            _require(
                len(axes) == 1 and not (index and has_trait(node, Trait.POOLS) and value.uses())
            )
            share = exact_quotient(
                element_count([self._old_shape(value)[axes[0]]]) or 0, self._size
            )
            self._places[value] = place = _Place(axes[0], *next(iter(mergers), (1, share or 0)))
            _require(len(mergers) <= 1 and self._is_at(value, place))
            axis = place.axis - len(self._old_shape(value))
            _require(all(self._fits_any_batch(each, axis) for each in _broadcast_operands(node)))

    def _join_branches(self, node: ir.Node) -> None:
        """All examples must take one branch, and both branches must leave them in one place."""
        _require(not any(each in self._places for each in node.inputs))
        self._free.infer(node)
        for output, *results in zip(
            node.outputs, *(g.outputs for g in subgraphs_of(node)), strict=True
        ):
            places = {self._places.get(each) for each in results}
            _require(len(places) == 1 and not any(map(self._counts_batch, results)))
            if (place := places.pop()) is not None:
                _require(self._is_at(output, place))
                self._places[output] = place

    def _fits_any_batch(self, operand: ir.Value, axis: int) -> bool:
        """Whether an operand broadcasts to a result with the batch on `axis`, counted from the end.

        The result's shape does not show this where it is taken from the other inputs, as a Gemm's.
        """
        growing = [each - len(self._old_shape(operand)) for each in self._batch_axes(operand)]
        return growing == [axis] if growing else self._old_size(operand, axis) == 1

    def _reshape(self, node: ir.Node, x: ir.Value, *, computed: bool) -> None:
        """A reshape keeps the number of elements in front of the batch, which tells its place."""
        y, place = node.outputs[0], self._places[x]
        ahead = (element_count(self._old_shape(x)[: place.axis]) or 0) * place.outer
        options = _possible_places(self._old_shape(y), ahead, self._size)
        _require(options and not any(each in self._places for each in node.inputs[1:]))
        self._free.infer(node)
        # With a batch of 1 there are several. The node may tell which, unless it is a Reshape whose
        # -1 would merely soak up the batch.
        for option in options:
            keeps = node.op_type != "Reshape" and option[1:] == place[1:]
            meant = computed or keeps or option.axis == 0 or option == options[0]
            if meant and self._is_at(y, option):
                self._places[y] = option
                return
        self._places[y] = new = options[0]
        self._split_an_axis |= place[1:] != (1, 1)
        op, sizes = Builder(node, self._names), list(self._old_shape(y))
        sizes[new.axis] = -1
        if all(isinstance(size, int) for size in sizes):
            target = op.value([size for size in sizes if isinstance(size, int)])
        else:
            _require(node.op_type == "Reshape")
            before, after = place.outer * place.inner, new.outer * new.inner
            size = op.value([-1])
            if isinstance(before, int) and isinstance(after, int):
                size = op("Mul", op("Div", _size_of(op, x, place.axis), before), after)
            target = op("ScatterElements", node.inputs[1], [new.axis], size)
        if node.op_type != "Reshape":
            node.op_type = "Reshape"
            node.attributes.clear()
            node.resize_inputs(2)
        node.replace_input_with(1, target)
        self._free.infer(node)
        _require(self._is_at(y, new))

    def _repeat_shared_operands(self, node: ir.Node, carrier: ir.Value) -> None:
        """Repeats for each example what the file holds for its own batch, such as a class token."""
        joins = node.op_type == "Concat"
        if not joins and not has_trait(node, Trait.ELEMENTWISE):
            return
        axis = self._places[carrier].axis - len(self._old_shape(carrier))
        size = self._old_shape(carrier)[axis]
        for index, value in enumerate(node.inputs):
            if value is None or value in self._places or self._old_size(value, axis) != size:
                continue
            if (joins and size == 1) or (size != 1 and self._is_repeated(value, axis)):
                op = Builder(node, self._names)
                one = value if size == 1 else op("Slice", value, [0], [1], [axis])
                sizes = op.concat(_size_of(op, carrier, axis), *[[1]] * (-1 - axis))
                node.replace_input_with(index, op("Expand", one, sizes))

    def _shrink_zeros(self, node: ir.Node) -> None:
        """TorchScript expands the zeros of the batch that it traced to the size of the real one."""
        zeros, sizes = fold_value(operand(node, 0)), self._fixed.constant(operand(node, 1))
        if (
            zeros is not None
            and sizes is not None
            and zeros.shape == tuple(sizes)
            and not zeros.any()
        ):
            node.replace_input_with(0, Builder(node, self._names).value(np.zeros((), zeros.dtype)))

    def _repeat_initial_states(self, node: ir.Node, x: ir.Value) -> None:
        """Gives each example the state that a recurrent layer starts with, if there is only one."""
        if not has_trait(node, Trait.RECURRENT):
            return
        _require(x is node.inputs[0])
        axis, roles = self._places[x].axis, parameter_roles(node)
        for index, value in enumerate(node.inputs):
            if value is None or value in self._places or roles.get(index, "state") != "state":
                continue
            # Lengths of sequences that the file holds are those of its own examples.
            _require(index in roles)
            array = fold_value(value)
            blank = self._is_repeated(value, axis - 3) or (array is not None and not array.any())
            _require(blank or self._old_size(value, axis - 3) == 1)
            op = Builder(node, self._names)
            sizes = op.concat(_size_of(op, x, axis), *[[1]] * (2 - axis))
            node.replace_input_with(
                index, op("Expand", op("Slice", value, [0], [1], [axis]), sizes)
            )

    def _is_repeated(self, value: ir.Value, axis: int) -> bool:
        """Whether a value is known to be the same all along an axis."""
        node = value.producer()
        if node is None or not has_trait(node, Trait.GENERATES) or node.inputs[0] is None:
            return False
        copies = has_trait(node, Trait.MOVES_DATA) and self._old_size(node.inputs[0], axis) == 1
        return copies or node.op_type == "ConstantOfShape"

    def _free_size_list(self, node: ir.Node, x: ir.Value) -> None:
        """Exporters write a fixed batch into the sizes of a resize, an Expand or an AffineGrid."""
        # A Tile takes counts, which are the same for any batch.
        generates = has_trait(node, Trait.GENERATES) and node.op_type != "Tile"
        takes_sizes = has_trait(node, Trait.RESIZES) or operator_of(node) or generates
        if not takes_sizes or x is not node.inputs[0] or "axes" in node.attributes:
            return
        axis = self._places[x].axis - len(self._old_shape(x))
        for index, value in enumerate(node.inputs[1:], 1):
            sizes = (
                self._free.info(value).values
                if value and value.dtype == ir.DataType.INT64
                else None
            )
            # Only Expand's sizes are aligned with the last axes, as it broadcasts.
            at = len(sizes or ()) + axis if node.op_type == "Expand" else self._places[x].axis
            if sizes and 0 <= at < len(sizes) and sizes[at] == self._old_shape(x)[axis]:
                op = Builder(node, self._names)
                freed = op("ScatterElements", value, [at], _size_of(op, x, axis))
                node.replace_input_with(index, freed)

    def _counts_batch(self, value: ir.Value) -> bool:
        sizes = self._free.info(value).values
        return any(depends_on(size, self._batch) for size in sizes or ())

    def _is_shape_arithmetic(self, value: ir.Value) -> bool:
        """Whether the analysis follows a result, so that no trace of the batch in it is lost."""
        sizes = self._free.info(value).values
        return sizes is not None and (
            None not in sizes or has_trait(value.producer(), Trait.MOVES_DATA)
        )

    def _batch_axes(self, value: ir.Value) -> list[int]:
        """Returns the axes that change with the batch."""
        old, new = self._fixed.shape(value) or (), self._free.shape(value) or ()
        return [axis for axis, size in enumerate(new) if len(old) == len(new) and self._grows(size)]

    def _is_at(self, value: ir.Value, place: _Place) -> bool:
        """Whether this axis alone grows, and in proportion to the batch."""
        wanted = place.outer * place.inner * self._batch
        return (
            self._batch_axes(value) == [place.axis]
            and (self._free.shape(value) or ())[place.axis] == wanted
        )

    def _grows(self, size: Dim) -> bool:
        """Whether a size follows the batch. If it has no formula, `_follow` checks its causes."""
        if not isinstance(size, Size):
            return False
        multiple = exact_quotient(size, self._batch) is not None
        return multiple or (size.is_formula and depends_on(size, self._batch))

    def _old_shape(self, value: ir.Value) -> Shape:
        shape = self._fixed.shape(value)
        _require(shape is not None)
        return shape or ()

    def _old_size(self, value: ir.Value, axis: int) -> Dim:
        """Returns the size of an axis that counts from the end. One that is missing broadcasts."""
        shape = self._old_shape(value)
        return shape[axis] if len(shape) >= -axis else 1


def _size_of(op: Builder, value: ir.Value, axis: int) -> ir.Value:
    return op("Gather", op("Shape", value), [axis])


def _broadcast_operands(node: ir.Node) -> list[ir.Value]:
    if has_trait(node, Trait.RECURRENT):  # Its bias goes to the gates.
        return []
    roles, every = parameter_roles(node), has_trait(node, Trait.ELEMENTWISE)
    return [
        value
        for index, value in enumerate(read_inputs(node))
        if value and (every or roles.get(index) in _BROADCAST_ROLES)
    ]


def _mixing_rule(node: ir.Node) -> mixing.MixingRule:
    if rule := record_of(node).mixes:
        return rule
    if has_trait(node, _MIXES_NOTHING):
        return mixing.nothing
    is_layer = has_trait(node, Trait.WINDOWED) or (
        operator_of(node) and has_trait(node, Trait.NORMALIZES)
    )
    _require(is_layer)
    return mixing.all_but_batch


def _possible_places(shape: Shape, ahead: Integer, batch: int) -> list[_Place]:
    """Returns the places with `ahead` elements in front of the batch, the likeliest first.

    That is an axis of the batch alone. Next is the last merger that is not the last axis: attention
    merges the batch with the heads that follow it, and a linear layer with the tokens before it.
    """
    places = []
    for axis in range(len(shape)):
        outer = exact_quotient(ahead, element_count(shape[:axis]) or 0)
        size = element_count(shape[axis : axis + 1]) or 0
        if outer and (inner := exact_quotient(size, outer * batch)):
            places.append(_Place(axis, outer, inner))
    alone = [place for place in places if place[1:] == (1, 1)]
    merged = [place for place in places[::-1] if place not in alone]
    return alone + sorted(merged, key=lambda place: place.axis == len(shape) - 1)
