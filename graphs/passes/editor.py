"""The main graph while it is being rewritten, with what is known of each value."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import constant, discard, is_constant, is_standard, is_used
from ortgrad.graphs.ir.provenance import add_origins, original, set_original
from ortgrad.graphs.onnx_tools import standard_opset
from ortgrad.opset.builder import Names
from ortgrad.opset.numerics import FLOAT32, Array
from ortgrad.opset.shapes import LONGEST_LIST, Known, Shape, is_short, is_single
from ortgrad.opset.table import attributes_of, has_trait, subgraphs_of
from ortgrad.opset.traits import Trait

_HOST_ARITHMETIC = "ortgrad.host_arithmetic"


def is_host_arithmetic(node: ir.Node) -> bool:
    """Whether a node of an optimized model works only on shapes and on a few scalars."""
    return _HOST_ARITHMETIC in node.metadata_props


def is_deterministic(node: ir.Node) -> bool:
    return node.domain == "" and not has_trait(node, Trait.RANDOM) and not subgraphs_of(node)


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, standard_opset(model)
        self.names, self.analysis = Names(model), ShapeAnalysis(model)
        self.known = self.analysis.known
        # Made from constants, shapes and fed scalars alone. Such arithmetic stays standard ONNX.
        self.on_host: set[ir.Value] = set()
        # One strict convolution forbids every rewrite that would change a rounding.
        self.strict = any(attributes_of(node).get("math") == "strict" for node in self.graph)
        self._small_constants: dict[object, ir.Value] = {}
        for value in self.graph.initializers.values():
            if is_constant(value):
                self._note_constant(value)
        for value in self.graph.inputs:
            self._note_input(value)

    def infer(self, node: ir.Node) -> None:
        self.analysis.infer(node)
        if self._stays_on_host(node):
            self.on_host.update(node.outputs)

    def known_of(self, values: Iterable[ir.Value | None]) -> list[Known | None]:
        return [self.known[value] if value else None for value in values]

    def shape(self, value: ir.Value) -> Shape | None:
        return self.known[value].shape

    def same_shape(self, first: ir.Value, *others: ir.Value) -> bool:
        shape = self.shape(first)
        return shape is not None and all(self.shape(other) == shape for other in others)

    def number(self, value: ir.Value | None) -> float | None:
        """The value of a constant with one element."""
        array = constant(value) if value and is_single(self.shape(value)) else None
        return None if array is None else float(array.item())

    def add_constant(self, array: Array) -> ir.Value:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= LONGEST_LIST else None
        if key in self._small_constants:
            return self._small_constants[key]
        tensor = ir.Tensor(np.require(array, requirements="C"))
        value = self.add_initializer(tensor, "ortgrad/constant")
        if key is not None:
            self._small_constants[key] = value
        return value

    def add_initializer(self, tensor: ir.TensorProtocol, stem: str) -> ir.Value:
        name, dtype = self.names.fresh(stem), ir.TensorType(tensor.dtype)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, type=dtype, shape=shape, const_value=tensor)
        self.graph.register_initializer(value)
        self._note_constant(value)
        return value

    def replace(self, node: ir.Node, *values: ir.Value) -> None:
        """Lets the users of the node's first outputs read `values`, which are equal to them."""
        if values == node.outputs:
            return
        for old, new in zip(node.outputs, values, strict=False):
            if new.producer() is not None and original(new) is None:
                if not is_used(new) and self.shape(old) is not None:
                    self.known[new] = self.known[old]  # The users' shapes were derived from it.
                if (tensor := original(old)) is not None:
                    old.name, new.name = new.name, old.name
                    set_original(new, tensor)
            old.replace_all_uses_with(new)
        discard(node)

    def take_over(self, new: ir.Value, old: ir.Value) -> None:
        """Gives `new` the name, type, provenance and users of `old`, which it now equals."""
        new.name, new.type, self.known[new] = old.name, old.type, self.known[old]
        set_original(new, original(old))
        old.replace_all_uses_with(new)

    def absorb(self, producer: ir.Node, consumer: ir.Node) -> None:
        """Removes a producer's only consumer, once the producer has been changed to do its work."""
        add_origins(producer, [consumer])
        self.take_over(producer.outputs[0], consumer.outputs[0])
        discard(consumer)

    def mark_host_arithmetic(self) -> None:
        for node in self.graph:
            if all(
                value in self.on_host
                and (value.dtype == ir.DataType.INT64 or is_short(self.shape(value)))
                for value in node.outputs
            ):
                node.metadata_props[_HOST_ARITHMETIC] = ""

    def _stays_on_host(self, node: ir.Node) -> bool:
        if node.domain != "" or not self.on_host.issuperset(filter(None, node.inputs)):
            return is_standard(node, "Shape") or is_standard(node, "Size")
        if has_trait(node, Trait.GENERATES) and not is_short(self.shape(node.outputs[0])):
            return False
        return is_deterministic(node)

    def _note_constant(self, value: ir.Value) -> None:
        self.analysis.info(value)
        self.on_host.add(value)

    def _note_input(self, value: ir.Value) -> None:
        if self.analysis.info(value) == Known(FLOAT32, ()):
            self.on_host.add(value)
