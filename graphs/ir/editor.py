"""The editor, which keeps a graph's shapes and provenance true while the graph is rewritten.

It builds on the changes of structure in `editing.py`, which need neither.
"""

import operator
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.analysis import ShapeAnalysis
from ortgrad.graphs.ir.editing import constant, discard, is_constant, is_standard, is_used
from ortgrad.graphs.ir.folding import can_fold, fold
from ortgrad.graphs.ir.onnx_tools import standard_opset
from ortgrad.graphs.ir.opset_builder import OpsetBuilder
from ortgrad.graphs.ir.provenance import add_origins, original, set_original, set_origins
from ortgrad.opset.conv.operators import MATH_NOTE
from ortgrad.opset.core.builder import Names, Operand
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.shapes import LONGEST_LIST, Shape, ValueInfo, is_short, is_single
from ortgrad.opset.core.table import attributes_of, has_trait, subgraphs_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import OPERATIONS, STEP

_HOST_ARITHMETIC = "ortgrad.host_arithmetic"


def is_host_arithmetic(node: ir.Node) -> bool:
    """Whether a node of an optimized model works only on shapes and on a few scalars."""
    return _HOST_ARITHMETIC in node.metadata_props


def is_deterministic(node: ir.Node) -> bool:
    return node.domain == "" and not has_trait(node, Trait.RANDOM) and not subgraphs_of(node)


class Editor:
    """Edits a model's main graph. Each node that was there must be given to `infer` first."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self.opset = model.graph, standard_opset(model)
        self.names, self.analysis = Names(model), ShapeAnalysis(model)
        self.known = self.analysis.known
        # These values come from constants, shapes and fed scalars alone, and are left to ORT.
        self.on_host: set[ir.Value] = set()
        # A strict model, or one strict convolution, forbids the rewrites that change a rounding.
        self.strict = model.metadata_props.get(MATH_NOTE) == "strict" or any(
            attributes_of(node).get("math") == "strict" for node in self.graph.all_nodes()
        )
        self._small_constants: dict[object, ir.Value] = {}
        for value in (*self.graph.initializers.values(), *self.graph.inputs):
            if self.analysis.info(value) == ValueInfo(FLOAT32, ()) or is_constant(value):
                self.on_host.add(value)

    def infer(self, node: ir.Node) -> None:
        self.analysis.infer(node)
        if self._stays_on_host(node):
            self.on_host.update(node.outputs)

    def builder(self, node: ir.Node, *others: ir.Node) -> "EditorBuilder":
        """Returns a builder whose nodes go in front of `node`, and do its work and the others'."""
        return EditorBuilder(self, node, *others)

    def shape(self, value: ir.Value) -> Shape | None:
        return self.known[value].shape

    def same_shape(self, first: ir.Value, *others: ir.Value) -> bool:
        shape = self.shape(first)
        return shape is not None and all(self.shape(other) == shape for other in others)

    def number(self, value: ir.Value | None) -> float | None:
        """Returns the value of a constant with one element."""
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
        value = ir.val(self.names.fresh(stem), const_value=tensor)
        self.graph.register_initializer(value)
        self.analysis.info(value)
        self.on_host.add(value)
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


class EditorBuilder(OpsetBuilder):
    """Folds constants, and gives each new node its shapes and its origins."""

    def __init__(self, editor: Editor, anchor: ir.Node, *others: ir.Node) -> None:
        super().__init__(anchor, editor.names)
        self.editor, self.opset, self._sources = editor, editor.opset, (anchor, *others)

    def known(self, value: ir.Value) -> ValueInfo:
        return self.editor.known[value]

    def contents(self, value: ir.Value) -> Array | None:
        return constant(value)

    def add_constant(self, array: Array) -> ir.Value:
        return self.editor.add_constant(array)

    def add_node(self, node: ir.Node) -> None:
        set_origins(node, self._sources)
        super().add_node(node)
        self.editor.infer(node)

    def __call__(self, op_type: str, /, *inputs: Operand | None, **attributes: Any) -> ir.Value:
        values = [None if item is None else self.value(item) for item in inputs]
        if can_fold(op_type) and all(value and is_constant(value) for value in values):
            result = fold(op_type, attributes, list(map(constant, values)))
            if result is not None:
                return self.add_constant(result)
        return super().__call__(op_type, *values, **attributes)

    def step(self, name: str, *inputs: Operand, dtype: ir.DataType | None = None) -> ir.Value:
        """A standard node that is this very step becomes it in place, which saves much time."""
        node = self._sources[0]
        same = is_standard(node, name) and not node.attributes and len(inputs) == len(node.inputs)
        dtype = dtype or (ir.DataType.BOOL if OPERATIONS[name].is_test else FLOAT32)
        if same and all(map(operator.is_, inputs, node.inputs)) and node.outputs[0].dtype == dtype:
            node.domain = STEP
            return node.outputs[0]
        return super().step(name, *inputs, dtype=dtype)

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        result = super().reshape(value, shape)
        if result is not value and not is_constant(result):
            self.editor.known[result] = ValueInfo(value.dtype, shape)
        return result
