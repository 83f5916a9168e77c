"""The main graph while it is being rewritten, with what is known of each value."""

import json
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files import tensor_array
from ortgrad.graphs.ir.analysis import ShapeAnalysis, is_short
from ortgrad.graphs.onnx_tools import standard_opset
from ortgrad.graphs.passes.originals import CHANNELS_LAST
from ortgrad.opset.builder import Names
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.numerics import FLOAT32, Array
from ortgrad.opset.shapes import LONGEST_LIST, Known, Shape, is_single
from ortgrad.opset.table import attributes_of, subgraphs_of

_ORIGINS = "ortgrad.origins"
_HOST_ARITHMETIC = "ortgrad.host_arithmetic"
# From small inputs, these make tensors of any size.
_GENERATORS = ("ConstantOfShape", "Expand", "Range", "Tile")

Rule = Callable[["Editor", ir.Node], object]


def origins(node: ir.Node) -> tuple[str, ...]:
    """The names of the nodes, in the converted model, whose work this node does or shares."""
    recorded = node.metadata_props.get(_ORIGINS)
    return (node.name or "",) if recorded is None else tuple(json.loads(recorded))


def set_origins(node: ir.Node, sources: Iterable[ir.Node]) -> None:
    names = dict.fromkeys(name for source in sources for name in origins(source))
    node.metadata_props[_ORIGINS] = json.dumps(list(names))


def is_host_arithmetic(node: ir.Node) -> bool:
    """Whether a node of an optimized model works only on shapes and on a few scalars."""
    return _HOST_ARITHMETIC in node.metadata_props


def is_standard(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def is_step(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == STEP and node.op_type in op_types


def is_deterministic(node: ir.Node) -> bool:
    random = node.op_type.startswith(("Bernoulli", "Dropout", "Multinomial", "Random"))
    return node.domain == "" and not random and not subgraphs_of(node)


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def use_count(value: ir.Value) -> int:
    """`uses()` copies them all, so asking once for each user would take quadratic time."""
    return len(value._uses)


def has_one_use(value: ir.Value) -> bool:
    return use_count(value) == 1


def is_constant(value: ir.Value) -> bool:
    """No feed can change it."""
    return value.is_initializer() and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or not is_constant(value) or value.const_value is None:
        return None
    return None if value.dtype == ir.DataType.STRING else tensor_array(value.const_value)


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, standard_opset(model)
        self.names, self.analysis = Names(model), ShapeAnalysis(model)
        self.known = self.analysis.known
        # Made from constants, shapes and fed scalars alone. Such arithmetic stays standard ONNX.
        self.on_host: set[ir.Value] = set()
        # One strict convolution forbids every rewrite that would change a rounding.
        self.strict = any(attributes_of(node).get("math") == "strict" for node in self.graph)
        self._given_names = {value.name for node in self.graph for value in node.outputs}
        self._small_constants: dict[object, ir.Value] = {}
        for value in self.graph.initializers.values():
            if is_constant(value):
                self._note_constant(value)
        for value in self.graph.inputs:
            self._note_input(value)

    def apply(self, *rules: Rule) -> None:
        """One walk in order. Each rule sees each node that is still there."""
        for node in list(self.graph):
            if node.graph is not None and node.outputs and node.outputs[0] not in self.known:
                self.infer(node)
            for rule in rules:
                if node.graph is not None:
                    rule(self, node)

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
        tensor = ir.tensor(np.require(array, requirements="C"))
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

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        old = optional(node, index)
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, value)
        self.discard(old.producer() if old else None)

    def replace(self, node: ir.Node, *values: ir.Value) -> None:
        """Let the users of the node's first outputs read `values`, which are equal to them."""
        for old, new in zip(node.outputs, values, strict=False):
            old.replace_all_uses_with(new)
            if new.producer() and self._is_original(old) and not self._is_original(new):
                old.name, new.name = new.name, old.name
        self.discard(node)

    def absorb(self, producer: ir.Node, consumer: ir.Node) -> None:
        """The producer has been changed to compute what its only consumer did."""
        result, old = producer.outputs[0], consumer.outputs[0]
        result.name, result.type, self.known[result] = old.name, old.type, self.known[old]
        set_origins(producer, (producer, consumer))
        self.replace(consumer, result)

    def discard(self, node: ir.Node | None) -> None:
        """Remove the node if nothing uses it, and then whatever only it used."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node is None or node.graph is not self.graph or not node.outputs:
                continue
            if not any(map(use_count, node.outputs)):
                captured = [value for inner in inner_nodes(node) for value in _released(inner)]
                pending += [value.producer() for value in (*captured, *_released(node))]
                self.graph.remove(node)

    def mark_host_arithmetic(self) -> None:
        for node in self.graph:
            if all(
                value in self.on_host
                and (value.dtype == ir.DataType.INT64 or is_short(self.shape(value)))
                for value in node.outputs
            ):
                node.metadata_props[_HOST_ARITHMETIC] = ""

    def _is_original(self, value: ir.Value) -> bool:
        name = value.name or ""
        return name in self._given_names or name.removesuffix(CHANNELS_LAST) in self._given_names

    def _stays_on_host(self, node: ir.Node) -> bool:
        inputs = operands(node)
        if not is_deterministic(node) or node.op_type in ("Shape", "Size"):
            return is_standard(node, "Shape", "Size")
        if node.op_type in _GENERATORS and not is_short(self.shape(node.outputs[0])):
            return False
        return self.on_host.issuperset(inputs)

    def _note_constant(self, value: ir.Value) -> None:
        self.analysis.info(value)
        self.on_host.add(value)

    def _note_input(self, value: ir.Value) -> None:
        if self.analysis.info(value) == Known(FLOAT32, ()):
            self.on_host.add(value)


def inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs_of(node) for inner in graph.all_nodes()]


def _released(node: ir.Node) -> Sequence[ir.Value]:
    values = operands(node)
    node.resize_inputs(0)
    return values
