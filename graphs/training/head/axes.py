"""Follows one axis of a tensor, that of the classes or features, from node to node."""

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import input_dependent, is_standard, operand, optional, reachable
from ortgrad.opset.conv.operators import CONV_DGRAD
from ortgrad.opset.core.shapes import Shape, element_count, shape_of
from ortgrad.opset.core.sizes import exact_quotient
from ortgrad.opset.core.table import (
    attributes_of,
    has_trait,
    operator_of,
    parameter_roles,
    read_inputs,
    record_of,
)
from ortgrad.opset.core.traits import Trait


@dataclasses.dataclass(frozen=True)
class Layer:
    """A product of data and a weight, which is input `index` of `node`.

    The layer's units lie along `weight_axis` of the weight, and along `axis` of the result.
    """

    node: ir.Node
    index: int
    weight_axis: int
    axis: int


class Axes:
    """Tells how the axes of a model's tensors correspond, for the graph as it is now."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.analysis = model, ShapeAnalysis(model)
        self.data = input_dependent(model.graph)

    def shape(self, value: ir.Value) -> Shape:
        """Returns the proved shape, with the sizes that only the file knows. It may be empty."""
        proved, declared = self.analysis.shape(value) or (), shape_of(value) or ()
        if not value.is_graph_output() or len(proved) != len(declared):
            return proved
        pairs = zip(proved, declared, strict=True)
        return tuple(b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)

    def width(self, value: ir.Value, axis: int) -> int | None:
        sizes = self.shape(value)[axis : axis + 1]
        return sizes[0] if sizes and isinstance(sizes[0], int) else None

    def data_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Returns the inputs that differ from one example to the next, apart from settings."""
        inputs = read_inputs(node)[: record_of(node).data]
        return [value for value in inputs if value is not None and value in self.data]

    def layer(self, node: ir.Node) -> Layer | None:
        weights = [
            (index, weight)
            for index, role in parameter_roles(node).items()
            if role == "weight" and (weight := optional(node, index)) and weight not in self.data
        ]
        if len(weights) != 1 or not has_trait(node, Trait.CONTRACTS | Trait.SUMS):
            return None
        (index, weight), attributes = weights[0], attributes_of(node)
        rank, weight_rank = len(self.shape(node.outputs[0])), len(self.shape(weight))
        if weight_rank < 2:
            return None
        if has_trait(node, Trait.WINDOWED):
            transposed = is_standard(node, "ConvTranspose") or operator_of(node) is CONV_DGRAD
            return Layer(node, index, int(transposed), 1)
        if "equation" in attributes:
            return _einsum_layer(node, index, rank)
        last = bool(index) != bool(attributes.get("transB" if index else "transA"))
        return Layer(node, index, weight_rank - 2 + last, max(rank - 2 + index, 0))

    def before(self, node: ir.Node, source: ir.Value, axis: int) -> int | None:
        """Returns the axis of an input that holds all of this axis of the node's result."""
        result = node.outputs[0]
        if _regroups(node):
            return _holding_axis(self.shape(result), axis, self.shape(source))
        return next((a for a, b in self._pairs(node, source) if b == axis), None)

    def after(self, node: ir.Node, source: ir.Value, axis: int) -> int | None:
        """Returns the axis of the node's result that holds all of this axis of an input."""
        if _regroups(node):
            return _holding_axis(self.shape(source), axis, self.shape(node.outputs[0]))
        return next((b for a, b in self._pairs(node, source) if a == axis), None)

    def unit_axis(self, value: ir.Value) -> int | None:
        """Returns the axis along which the units of the last layer lie, if there is one."""
        shape = self.shape(value)
        order = sorted(
            [*range(len(shape))[1:2], *range(len(shape))[:1:-1]], key=lambda a: shape[a] == 1
        )
        found = (a for a in order if isinstance(shape[a], int) and self._leads_to_units(value, a))
        return next(found, None)

    def squeezing(self, value: ir.Value) -> list[ir.Node]:
        """Returns the node that drops the axis of a single unit, and the pointwise ones after it.

        The list is empty unless the value is the result of such nodes.
        """
        nodes: list[ir.Node] = []
        while (node := value.producer()) and self.data_inputs(node) == [node.inputs[0]]:
            nodes.insert(0, node)
            result, value = self.shape(value), operand(node, 0)
            if not has_trait(node, Trait.ELEMENTWISE):
                shape, axis = self.shape(value), self.unit_axis(value)
                if axis is None or shape[axis] != 1 or not has_trait(node, Trait.MOVES_DATA):
                    break
                return nodes if result == shape[:axis] + shape[axis + 1 :] else []
        return []

    def _leads_to_units(self, value: ir.Value, axis: int) -> bool:
        pending, seen = [(value, axis)], set[tuple[ir.Value, int]]()
        while pending:
            value, axis = place = pending.pop()
            if place in seen or (node := value.producer()) is None:
                continue
            seen.add(place)
            if layer := self.layer(node):
                if layer.axis == axis:
                    return True
                continue
            for source in self.data_inputs(node):
                if (earlier := self.before(node, source, axis)) is not None:
                    pending.append((source, earlier))
        return False

    def ancestors(self, *values: ir.Value) -> set[ir.Value]:
        """Returns the values and all the data that they are computed from."""
        return reachable(values, lambda v: self.data_inputs(n) if (n := v.producer()) else ())

    def _pairs(self, node: ir.Node, source: ir.Value) -> Iterator[tuple[int, int]]:
        """Yields each axis of an input that the node keeps whole, with its place in the result."""
        old, new = self.shape(source), self.shape(node.outputs[0])
        kept, places = list(range(len(old))), list(range(len(new)))
        attributes = attributes_of(node)
        if has_trait(node, Trait.ELEMENTWISE):
            places = places[len(new) - len(old) :]
        elif has_trait(node, Trait.REARRANGES):
            kept = list(attributes.get("perm") or kept[::-1])
        elif has_trait(node, Trait.REDUCES) and len(new) < len(old):
            reduced = self.reduced_axes(node)
            kept = [axis for axis in kept if axis not in reduced]
        elif is_standard(node, "Gather") and old:
            cut = attributes.get("axis", 0) % len(old)
            kept = kept[:cut] + kept[cut + 1 :] if source is node.inputs[0] else []
            places = places[:cut] + places[len(new) - len(old) + cut + 1 :]
        if len(kept) == len(places):
            for a, b in zip(kept, places, strict=True):
                # DepthToSpace keeps the classes on their axis, and takes pixels out of it.
                shuffles = a == 1 and "blocksize" in attributes
                if old[a] == new[b] or shuffles:
                    yield a, b

    def reduced_axes(self, node: ir.Node) -> list[int]:
        """Returns the axes that a node with the trait REDUCES combines."""
        attributes, rank = attributes_of(node), len(self.shape(node.inputs[0] or ir.Value()))
        if has_trait(node, Trait.POOLS):
            return list(range(2, rank))
        listed = self.analysis.constant(given) if (given := optional(node, 1)) else None
        axes = attributes.get("axes", ()) if listed is None else listed.ravel().tolist()
        axes = [attributes.get("axis", 0)] if has_trait(node, Trait.INSPECTS) else axes
        return [axis % max(rank, 1) for axis in axes or range(rank)]


def _regroups(node: ir.Node) -> bool:
    return has_trait(node, Trait.RESHAPES) and not has_trait(node, Trait.ELEMENTWISE)


def _holding_axis(shape: Shape, axis: int, other: Shape) -> int | None:
    """Returns the axis of a reshaped tensor that holds all of `axis`, perhaps merged with more."""

    def divides(part: Shape, whole: Shape) -> bool:
        a, b = element_count(part), element_count(whole)
        return a is not None and b is not None and exact_quotient(b, a) is not None

    # Sizes without a formula may hide the counts on one side, so either side may tell.
    places = [
        at
        for at in range(len(other))
        if (divides(other[at + 1 :], shape[axis + 1 :]) and divides(shape[axis:], other[at:]))
        or (divides(other[:at], shape[:axis]) and divides(shape[: axis + 1], other[: at + 1]))
    ]
    equal = [at for at in range(len(other)) if other[at] == shape[axis]]
    if shape[axis] == 1:
        places = [at for at in places if at in equal]
    elif not places and len(equal) == 1 and not all(isinstance(n, int) for n in other[1:]):
        places = equal
    return min(places, key=lambda at: (at not in equal, at == 0), default=None)


def _einsum_layer(node: ir.Node, index: int, rank: int) -> Layer | None:
    """The units are the one axis of the result that only the weight has."""
    equation, _, result = attributes_of(node)["equation"].replace(" ", "").partition("->")
    terms = equation.split(",")
    weight = terms.pop(index)
    units = [label for label in weight if label in result and label not in "".join(terms)]
    if len(units) != 1 or "." in weight:
        return None
    at = result.index(units[0])
    axis = rank - len(result) + at if "." in result[:at] else at
    return Layer(node, index, weight.index(units[0]), axis)
