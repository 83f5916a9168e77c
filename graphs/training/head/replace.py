"""Gives a head a new number of classes, and takes along everything that is computed from it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import (
    discard,
    has_one_use,
    is_standard,
    is_used,
    operand,
    operands,
    optional,
    reachable,
    reads,
    set_attributes,
)
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.training.head.axes import Axes
from ortgrad.graphs.training.head.initialization import NEUTRAL, Initializer
from ortgrad.graphs.training.head.search import Head, is_depthwise
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.shapes import declarable, shape_of
from ortgrad.opset.core.table import (
    attributes_of,
    describe,
    has_trait,
    parameter_roles,
    read_inputs,
    record_of,
)
from ortgrad.opset.core.traits import Trait

_INT64 = ir.DataType.INT64


class Replacement:
    """Replaces heads of one width. Making it changes nothing, and `apply` changes the model.

    `stranded` has the outputs that cannot follow, each with the node that is in the way.
    """

    def __init__(self, axes: Axes, heads: Sequence[Head], classes: int) -> None:
        self._axes, self._model, self._names = axes, axes.model, Names(axes.model)
        self._old, self._classes = heads[0].width, classes
        self._layers = {layer.node: layer for head in heads for layer in head.layers}
        self._places = {value: axis for head in heads for value, axis in head.places.items()}
        self._labels: set[ir.Value] = set()
        self._rankings: list[ir.Node] = []
        blocked: dict[ir.Value, ir.Node] = {}
        for node in self._model.graph:
            axes.analysis.infer(node)  # The old shapes are needed after the graph has changed.
            cause = next((blocked[value] for value in reads(node) if value in blocked), None)
            if cause is not None or not self._follows(node):
                blocked.update(dict.fromkeys(node.outputs, cause or node))
        self.stranded = {v: blocked[v] for v in self._model.graph.outputs if v in blocked}

    def apply(self, start: Initializer) -> list[str]:
        """Removes the stranded outputs, and returns the names of the new weights."""
        graph, made = self._model.graph, list[str]()
        for value in self.stranded:
            graph.outputs.remove(value)
            _remove_unused(value)
        nodes = [node for node in graph if not self._places.keys().isdisjoint(node.outputs)]
        sizes = {value: self._width(value, axis) for value, axis in self._places.items()}
        for node in nodes:
            made += [self._set(node, *each) for each in self._new_operands(node, start)]
        analysis = ShapeAnalysis(self._model)
        for node in nodes:
            self._resize_size_list(node, analysis, sizes)
        for node in self._rankings:
            self._shorten_ranking(node)
        for value, axis in self._places.items():
            if (shape := shape_of(value)) is not None and len(shape) > axis:
                value.shape = ir.Shape(
                    declarable([*shape[:axis], sizes[value], *shape[axis + 1 :]])
                )
        infer_shapes(self._model)
        return made

    def _follows(self, node: ir.Node) -> bool:
        """Notes where a node's results hold the classes. Returns False if it needs the old ones."""
        axes, places = self._axes, self._places
        if node in self._layers or node.outputs[0] in places:
            return True
        if not self._labels.isdisjoint(read_inputs(node)):
            table = operand(node, 0)
            if table not in axes.data and self._old in axes.shape(table):
                return False  # It looks up the old classes' names.
            self._labels.update(
                node.outputs if has_trait(node, Trait.REARRANGES | Trait.CASTS) else ()
            )
        carriers = [value for value in read_inputs(node) if value in places and value is not None]
        if not carriers:
            return places.keys().isdisjoint(set(reads(node)) - set(node.inputs))
        if "weight" in parameter_roles(node).values():
            return False
        source, is_ranking = carriers[0], is_standard(node, "TopK")
        if (
            is_ranking
            and attributes_of(node).get("axis", -1) % len(axes.shape(source)) == places[source]
        ):
            self._rankings.append(node)
        elif (axis := axes.after(node, source, places[source])) is not None:
            shape = axes.shape(node.outputs[0])
            places.update({each: axis for each in node.outputs if axes.shape(each) == shape})
            others = [each for each in axes.data_inputs(node) if each not in places]
            return self._old == 1 or all(axes.before(node, each, axis) is None for each in others)
        elif not has_trait(node, Trait.REDUCES):
            # Picking by a computed index, such as the best class's, works at any width.
            picks = has_trait(node, Trait.MOVES_DATA) and optional(node, 1) in self._labels
            return picks or self._old == self._classes
        self._labels.update(each for each in node.outputs if each.dtype == _INT64)
        return True

    def _width(self, value: ir.Value, axis: int) -> int | None:
        """Returns the new size of an axis that holds the classes."""
        size = self._axes.width(value, axis)
        return None if size is None else size // self._old * self._classes

    def _widened(self, value: ir.Value, axis: int) -> list[int]:
        shape = [*self._axes.shape(value)]
        shape[axis] = self._width(value, axis)
        sizes = [size for size in shape if isinstance(size, int)]
        if len(sizes) < len(shape):
            raise InputError(f"the shape of {value.name!r} is not fixed")
        return sizes

    def _new_operands(self, node: ir.Node, start: Initializer) -> list[tuple[int, Array]]:
        """Returns new contents for each constant input that has an entry for each class."""
        axes, new = self._axes, list[tuple[int, Array]]()
        roles, layer = parameter_roles(node), axes.layer(node)
        if layer is not None and is_depthwise(axes, layer):
            shape = self._widened(weight := operand(node, layer.index), 0)
            new.append((layer.index, np.broadcast_to(_contents(weight, node).mean(0), shape)))
            set_attributes(node, group=shape[0])
        elif layer is not None:
            shape = self._widened(operand(node, layer.index), layer.weight_axis)
            fan_in = math.prod(shape) // shape[layer.weight_axis]
            new.append((layer.index, start.weight(shape, fan_in)))
        for index, value in enumerate(node.inputs[: record_of(node).data]):
            is_weight = layer is not None and index == layer.index
            if value is None or value in axes.data or is_weight or value.dtype == _INT64:
                continue
            if (axis := self._operand_axis(node, value, index in roles)) is None:
                continue
            shape, role = self._widened(value, axis), roles.get(index, "")
            if role == "bias" or is_standard(node, "Add") or is_standard(node, "Sub"):
                new.append((index, start.bias(shape)))
            else:  # A factor keeps its typical size.
                fill = NEUTRAL[role] if role in NEUTRAL else np.abs(_contents(value, node)).mean()
                new.append((index, np.full(shape, fill)))
        return new

    def _operand_axis(self, node: ir.Node, value: ir.Value, has_role: bool) -> int | None:
        """Returns the axis of a constant operand that is paired with the classes, if any is."""
        result = next(each for each in node.outputs if each in self._places)
        place, shape = self._places[result], self._axes.shape(value)
        width = self._axes.width(result, place)
        if has_role and place == 1 and shape == (width,):
            return 0
        # With one class, only a layer's bias can be told from a constant that is broadcast.
        is_bias = is_standard(node, "Add") and any(
            v.producer() in self._layers for v in operands(node)
        )
        if not (has_role or has_trait(node, Trait.ELEMENTWISE)) or (
            width == 1 and not (has_role or is_bias)
        ):
            return None
        axis = place - len(self._axes.shape(result)) + len(shape)
        return axis if axis >= 0 and shape[axis] == width else None

    def _set(self, node: ir.Node, index: int, array: Array) -> str:
        """Makes an input constant. Its initializer keeps its name, unless another node needs it."""
        value = operand(node, index)
        while has_one_use(value) and (step := value.producer()) and _keeps_axes(step):
            if not has_trait(step, Trait.CASTS | Trait.ELEMENTWISE):
                order = attributes_of(step).get("perm") or range(array.ndim)[::-1]
                array = array.transpose(np.argsort(order))
            node, index, value = step, 0, operand(step, 0)
        array = np.array(array, (value.dtype or FLOAT32).numpy(), order="C")
        if not (value.is_initializer() and has_one_use(value)):
            fresh = ir.val(self._names.fresh(f"{value.name}_head"), value.dtype or FLOAT32)
            node.replace_input_with(index, fresh)
            removed = [each for each in _remove_unused(value) if each.dtype == value.dtype]
            if removed:
                fresh.name = max(removed, key=_size).name
            fresh.const_value, value = ir.tensor(array), fresh
            self._model.graph.register_initializer(fresh)
        value.const_value, value.shape = ir.tensor(array, name=value.name), ir.Shape(array.shape)
        return value.name or ""

    def _resize_size_list(
        self, node: ir.Node, analysis: ShapeAnalysis, sizes: dict[ir.Value, int | None]
    ) -> None:
        """Corrects the list of a reshape, a resize or an Expand that spells out the old width."""
        takes_sizes = is_standard(node, "Reshape") or has_trait(
            node, Trait.RESIZES | Trait.GENERATES
        )
        result = node.outputs[0]
        for index, value in enumerate(node.inputs if takes_sizes else ()):
            if not index or value is None or value.dtype != _INT64:
                continue
            stored = value.const_value and tuple(tensor_array(value.const_value).ravel().tolist())
            listed = stored or analysis.info(value).values or ()
            place, rank = self._places[result], len(self._axes.shape(result))
            named = [a % rank for a in attributes_of(node).get("axes", range(rank)[-len(listed) :])]
            old, new = self._axes.width(result, place), sizes[result]
            if not listed or place not in named or old is None or new is None:
                continue
            if listed[at := named.index(place)] != old:
                continue
            change = np.eye(len(listed), dtype=np.int64)[at] * (new - old)
            if value not in self._axes.data and (constant := fold_value(value)) is not None:
                self._set(node, index, constant + change)
            elif stored:
                self._set(node, index, stored + change)
            else:
                node.replace_input_with(index, Builder(node, self._names)("Add", value, change))

    def _shorten_ranking(self, node: ir.Node) -> None:
        """A TopK cannot rank more classes than there are."""
        if "k" in node.attributes:
            set_attributes(node, k=min(attributes_of(node)["k"], self._classes))
        elif (k := fold_value(operand(node, 1))) is not None and k.max() > self._classes:
            self._set(node, 1, np.minimum(k, self._classes))


def _keeps_axes(node: ir.Node) -> bool:
    """Whether a node gives its input's axes as they are, though perhaps in another order."""
    reshapes = has_trait(node, Trait.RESHAPES) and not has_trait(node, Trait.ELEMENTWISE)
    return has_trait(node, Trait.CASTS | Trait.REARRANGES) and not reshapes


def _contents(value: ir.Value, node: ir.Node) -> Array:
    array = tensor_array(value.const_value) if value.const_value is not None else fold_value(value)
    if array is None:
        raise InputError(f"{describe(node)} has a computed operand for each class")
    return array.astype(np.float32)


def _size(value: ir.Value) -> int:
    return 0 if value.const_value is None else value.const_value.size


def _remove_unused(value: ir.Value) -> list[ir.Value]:
    """Removes what only this value needed, and returns the initializers among that."""
    sources = reachable([value], lambda each: operands(n) if (n := each.producer()) else ())
    discard(value.producer())
    removed = [each for each in sources if each.is_initializer() and not is_used(each)]
    for each in removed:
        assert each.graph is not None
        graph = each.graph
        if each.is_graph_input():
            graph.inputs.remove(each)
        del graph.initializers[each.name or ""]
    return sorted(removed, key=lambda each: each.name or "")
