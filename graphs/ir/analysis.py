"""Shape analysis: the type and the shape of each value, and the elements of the short ones.

It has one policy: a size equals another only where the graph proves it. So each dynamic axis of an
input gets a size of its own, whatever the file calls it. Of the shapes that a file declares for
other values, only the rank is used, and only where no rule gives one.
"""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.files.models import tensor_array
from ortgrad.graphs.ir.control_flow.shapes import through_subgraphs
from ortgrad.graphs.ir.folding import fold_elements
from ortgrad.graphs.ir.onnx_inference import OnnxInference, tied_type
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import Declined, blame
from ortgrad.opset.core.numerics import DATA_TYPES, FLOAT32, Array
from ortgrad.opset.core.operator import Attributes, Operator, Role
from ortgrad.opset.core.shapes import Dim, Shape, ValueInfo, element_count, is_short, shape_of
from ortgrad.opset.core.sizes import Size, as_extent, is_nonnegative
from ortgrad.opset.core.table import (
    attributes_of,
    describe,
    has_record,
    operator_of,
    record_of,
    subgraphs_of,
)
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.standard.call import Node
from ortgrad.opset.standard.record import Record
from ortgrad.opset.standard.shape_rules import MALFORMED, OUTPUT_COUNT, elementwise

Inputs = Sequence[ValueInfo | None]

_NOTHING = ValueInfo()
_INT64 = ir.DataType.INT64
_TENSOR = ir.AttributeType.TENSOR
_PLAIN_ATTRIBUTES = frozenset(
    ir.AttributeType[kind + plural] for kind in ("INT", "FLOAT", "STRING") for plural in ("", "S")
)


class ShapeAnalysis:
    """Analyses a model's nodes one at a time, on demand, so it can follow a graph as it grows.

    Every size in a shape is an `int` or a `Size`. A value that has no type is given the one found.
    The initializers in `variables` are not taken as constant. Without `check_types`, our nodes may
    read floats of any width, as they do until `insert_casts` has run.
    """

    def __init__(
        self, model: ir.Model, variables: Collection[ir.Value] = (), *, check_types: bool = False
    ) -> None:
        self.known: dict[ir.Value, ValueInfo] = {}
        self._opset = model.opset_imports.get("", 0)
        self._variables, self._check_types = set(variables), check_types
        self._onnx = OnnxInference(model.opset_imports)
        self._memo: dict[Hashable, Sequence[ValueInfo]] = {}

    def info(self, value: ir.Value) -> ValueInfo:
        """Returns what is known of a value, after analysing the nodes that lead to it."""
        pending = [value]
        while value not in self.known:
            top = pending[-1]
            node = top.producer()
            if top in self.known:
                pending.pop()
            elif node is None:
                self.known[top] = self._source(top)
            elif missing := [each for each in node.inputs if each and each not in self.known]:
                pending += missing
            else:
                self.infer(node)
        return self.known[value]

    def shape(self, value: ir.Value) -> Shape | None:
        return self.info(value).shape

    def constant(self, value: ir.Value) -> Array | None:
        """Returns the contents of a short tensor, if they are the same in every run."""
        array = self.info(value).as_array()
        return None if array is None or array.dtype == object else array

    def infer(self, node: ir.Node) -> None:
        """Analyses a node that is new or has changed. One of ours is checked on the way."""
        known = self.known
        inputs = [
            None if each is None else known.get(each) or self.info(each) for each in node.inputs
        ]
        attributes, record = attributes_of(node), record_of(node)
        found: Sequence[ValueInfo] = ()
        if operator := operator_of(node):
            found = self._ours(node, operator, attributes, inputs)
        elif node.domain == STEP:
            found = self._by_rule(node, Record(node.op_type, Trait.ELEMENTWISE), {}, inputs)
        elif attributes and subgraphs_of(node):
            found = through_subgraphs(node, inputs, self._opset, self._subgraph)
        elif node.outputs and (node.domain == "" or has_record(node)):
            found = self._standard(node, record, attributes, inputs)
        elif node.outputs:
            found = self._onnx.infer(node, inputs)
        for index, value in enumerate(node.outputs):
            result = self._complete(value, found[index] if index < len(found) else _NOTHING, inputs)
            if record.fold and node.domain == "" and is_short(result.shape):
                values = fold_elements(node.op_type, attributes, inputs, result)
                result = ValueInfo(result.dtype, result.shape, values)
            known[value] = result

    def _source(self, value: ir.Value) -> ValueInfo:
        """Describes an input or an initializer."""
        tensor = value.const_value
        if tensor is not None and not value.is_graph_input():
            return _of_tensor(tensor, read=value not in self._variables)
        if not isinstance(value.type, ir.TensorType):
            return _NOTHING
        shape = shape_of(value)
        sizes = (size if isinstance(size, int) else Size.of_input() for size in shape or ())
        return ValueInfo(value.dtype, None if shape is None else tuple(sizes))

    def _complete(self, value: ir.Value, found: ValueInfo, inputs: Inputs) -> ValueInfo:
        """Adds the declared type and rank, and gives each size without a formula its identity."""
        if value.type is None:
            if found.dtype is not None and value.name:
                value.type = ir.TensorType(found.dtype)
        elif not isinstance(value.type, ir.TensorType):
            return _NOTHING
        dtype, shape = found.dtype if value.type is None else value.dtype, found.shape
        if shape is None and value.shape is not None:
            shape = (None,) * len(value.shape)
        if shape and not all(map(_is_size, shape)):
            causes = [
                n for each in inputs if each for n in (*(each.shape or ()), *(each.values or ()))
            ]
            shape = tuple(size if _is_size(size) else Size.unknown(causes) for size in shape)
        if dtype == found.dtype and shape is found.shape:
            return found
        return ValueInfo(dtype, shape)

    def _ours(
        self, node: ir.Node, operator: Operator, attributes: Attributes, inputs: Inputs
    ) -> Sequence[ValueInfo]:
        if not self._check_types:
            inputs = [
                ValueInfo(FLOAT32, each.shape, each.values)
                if each and each.dtype in DATA_TYPES and port.role in (Role.PARAMETER, Role.FLOAT32)
                else each
                for port, each in zip(operator.inputs, inputs, strict=False)
            ]
        key = _key(node, inputs)
        if key not in self._memo:
            with blame(describe(node)):
                self._memo[key] = operator.infer(attributes, inputs)
        return self._memo[key]

    def _standard(
        self, node: ir.Node, record: Record, attributes: Attributes, inputs: Inputs
    ) -> Sequence[ValueInfo]:
        first = inputs[0] if inputs else None
        match node.op_type:
            case "Constant" if "value" in attributes and node.attributes["value"].type == _TENSOR:
                return [_of_tensor(attributes["value"], read=True)]
            case "Constant" if len(attributes) == 1 and (array := _literal(attributes)) is not None:
                return [_of_tensor(ir.tensor(array), read=True)]
            case "Shape" if first and first.shape is not None and _all_integers(attributes):
                sizes = first.shape[attributes.get("start") : attributes.get("end")]
                return [ValueInfo(_INT64, (len(sizes),), tuple(map(_extent, sizes)))]
            case "Size" if first and first.shape is not None:
                return [ValueInfo(_INT64, (), (_extent(element_count(first.shape)),))]
        found = self._by_rule(node, record, attributes, inputs)
        if found and found[0].shape is not None and all(each.dtype for each in found):
            return found
        key = _key(node, inputs)
        by_onnx = self._memo.get(key) or self._onnx.infer(node, inputs)
        if by_onnx[0].shape is None and record.decomposition:
            by_onnx = self._by_decomposition(node, record, inputs) or by_onnx
        # A `ValueInfo` describes only tensors, so no other node can stand for its like.
        if all(each.dtype for each in (*inputs, *by_onnx) if each):
            self._memo[key] = by_onnx
        shapes = [
            each.shape for each in (found if found and found[0].shape is not None else by_onnx)
        ]
        types = [tied_type(node, self._opset, inputs) or by_onnx[0].dtype]
        return list(map(ValueInfo, types + [each.dtype for each in by_onnx[1:]], shapes))

    def _by_rule(
        self, node: ir.Node, record: Record, attributes: Attributes, inputs: Inputs
    ) -> Sequence[ValueInfo]:
        """Applies the record's shape rule. The result is empty if there is no answer."""
        rule = record.shape_rule or (elementwise if Trait.ELEMENTWISE in record.traits else None)
        if rule is None or any(each and each.shape is None for each in inputs[: record.data]):
            return ()
        try:
            shapes = rule({**attributes, OUTPUT_COUNT: len(node.outputs)}, inputs)
        except MALFORMED:
            return ()
        dtype = node.outputs[0].dtype or tied_type(node, self._opset, inputs)
        if len(node.outputs) == 1:
            return [ValueInfo(dtype, shapes[0])]
        return [
            ValueInfo(value.dtype, shape)
            for value, shape in zip(node.outputs, shapes, strict=False)
        ]

    def _by_decomposition(
        self, node: ir.Node, record: Record, inputs: Inputs
    ) -> Sequence[ValueInfo]:
        """Analyses the operator's parts in a graph of their own, or returns nothing."""
        graph = ir.Graph([], [], nodes=[], opset_imports={"": onnx.defs.onnx_opset_version()})
        model = ir.Model(graph, ir_version=onnx.IR_VERSION)
        given = [
            ir.val(f"input_{at}", each.dtype) if each else None for at, each in enumerate(inputs)
        ]
        copy = ir.Node(
            node.domain, node.op_type, given, node.attributes, num_outputs=len(node.outputs)
        )
        parts = ShapeAnalysis(model)
        parts.known |= {
            value: each for value, each in zip(given, inputs, strict=True) if value and each
        }
        parts.known |= dict.fromkeys(copy.outputs, _NOTHING)
        try:
            results = record.decompose(_PartsBuilder(model, parts), Node.of(copy, self._opset))
        except (Declined, *MALFORMED):  # ORT will say what is wrong with such a node.
            return ()
        return list(map(parts.info, results))

    def _subgraph(self, graph: ir.Graph, inputs: Sequence[ValueInfo]) -> list[ValueInfo]:
        for index, value in enumerate(graph.inputs):
            found = inputs[index] if index < len(inputs) else _NOTHING
            self.known[value] = self._complete(value, found, inputs)
        for node in graph:
            self.infer(node)
        return list(map(self.info, graph.outputs))


class _PartsBuilder(Builder):
    """Answers a decomposition's questions from an analysis."""

    def __init__(self, model: ir.Model, analysis: ShapeAnalysis) -> None:
        super().__init__(model.graph, Names(model), "part")
        self._analysis = analysis

    def known(self, value: ir.Value) -> ValueInfo:
        return self._analysis.info(value)

    def contents(self, value: ir.Value) -> Array | None:
        return self._analysis.constant(value)


def _is_size(size: object) -> bool:
    return isinstance(size, Size) or (isinstance(size, int) and 0 <= size < 2**63)


def _extent(size: Dim) -> int | Size:
    assert isinstance(size, int | Size)
    return size if is_nonnegative(size) else as_extent(size)


def _of_tensor(tensor: ir.TensorProtocol, *, read: bool) -> ValueInfo:
    shape = tuple(tensor.shape.numpy())
    if not read or not is_short(shape) or tensor.dtype == ir.DataType.STRING:
        return ValueInfo(tensor.dtype, shape)
    return ValueInfo(tensor.dtype, shape, tuple(tensor_array(tensor).ravel().tolist()))


def _literal(attributes: Attributes) -> Array | None:
    """Returns the numbers of a Constant that holds them without a tensor."""
    ((name, value),) = attributes.items()
    dtype = {"value_int": np.int64, "value_float": np.float32}.get(name.removesuffix("s"))
    try:
        return None if dtype is None else np.array(value, dtype)
    except MALFORMED:
        return None


def _all_integers(attributes: Attributes) -> bool:
    return all(isinstance(value, int) for value in attributes.values())


def _key(node: ir.Node, inputs: Inputs) -> Hashable:
    """Nodes with the same key have the same shapes, and networks repeat their layers."""
    settings = [
        (name, each.value) if each.type in _PLAIN_ATTRIBUTES else object()
        for name, each in node.attributes.items()
    ]
    named = [bool(value.name) for value in node.outputs]
    return node.domain, node.op_type, *settings, *inputs, *named
