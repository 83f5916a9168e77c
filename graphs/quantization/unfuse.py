"""Splits each fused quantised node into DequantizeLinear, a float operator and QuantizeLinear.

That is the QDQ format, so the later stages need to know no other.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.editing import (
    discard,
    has_one_use,
    is_standard,
    is_used,
    operand,
    operands,
    optional,
    substitute,
)
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.graphs.ir.onnx_tools import is_well_formed, standard_opset
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.errors import Declined, InputError, blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import attributes_of, describe, has_trait, record_of
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Arguments, Node
from ortgrad.opset.standard.records.quantized.linear import dequantized
from ortgrad.opset.standard.records.quantized.products import INTEGER_PRODUCTS
from ortgrad.opset.standard.reference.quantized.linear import UINT8, Ports
from ortgrad.opset.standard.reference.quantized.weights import n_bit_codes
from ortgrad.opset.standard.shape_rules import MALFORMED

_UNSIGNED = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 8: np.uint8}
_FLOAT_MODEL = "train the float model, and quantise it again"


def is_fused(node: ir.Node | None) -> bool:
    basic = has_trait(node, Trait.QUANTIZES | Trait.DEQUANTIZES)
    return has_trait(node, Trait.QUANTIZED) and not basic


class Unfuser:
    """Splits the nodes of a model whose shapes have been inferred.

    A weight that is packed into bytes is replaced by its codes, under the same name.
    """

    def __init__(self, model: ir.Model) -> None:
        self._model, self._names = model, Names(model)
        self._unpacked: dict[ir.Value, ir.Value] = {}

    def split_all(self) -> None:
        while fused := list(filter(is_fused, self._model.graph)):
            for node in fused:
                self.split(node)
            infer_shapes(self._model)

    def split(self, node: ir.Node) -> None:
        """Replaces one node. Its parts have no shapes yet, and may be fused nodes in turn."""
        op, opset = Builder(node, self._names), standard_opset(self._model)
        with blame(describe(node)), op.arithmetic():
            require(is_well_formed(node, opset), "its inputs or attributes do not fit its operator")
            try:
                last, results = self._parts(op, Node.of(node, opset))
            except Declined as reason:
                raise InputError(f"it cannot be trained, as {reason}; {_FLOAT_MODEL}") from reason
            except InputError:
                raise
            except MALFORMED as error:
                raise InputError(f"its inputs or attributes do not fit: {error}") from error
        sources = [value.producer() for value in operands(last)]
        substitute(last, results, op.nodes)
        for source in sources:
            discard(source)

    def _parts(self, op: Builder, node: Node) -> tuple[ir.Node, list[ir.Value]]:
        """Returns the last of the nodes that the parts replace, and their results."""
        source, record = node.source, record_of(node.source)
        if source.op_type in INTEGER_PRODUCTS:
            return _scaled_product(op, node)
        if source.op_type == "MatMulNBits":
            return source, [self._n_bit_product(op, node)]
        if record.decomposition is None:
            raise Declined("its weights cannot be written back")
        results = list(record.decompose(op, node))
        if any(map(is_used, node.outputs[len(results) :])):
            raise Declined("its other outputs are used")
        return source, results

    def _n_bit_product(self, op: Builder, node: Node) -> ir.Value:
        packed, arrays = (
            node.input(1),
            [None, *(fold_value(v) if v else None for v in node.inputs[1:4])],
        )
        floats = any(each is not None and each.dtype != UINT8 for each in arrays[3:])
        if not packed.is_initializer() or node.optional(4) or floats:
            raise Declined("it has computed weights, reordered groups or fractional zero points")
        codes, zero = (
            each.astype(_UNSIGNED[node["bits"]])
            for each in n_bit_codes(Arguments(attributes_of(node.source), arrays))
        )
        rows = op(
            "DequantizeLinear",
            self._in_place_of(packed, codes),
            node.input(2),
            zero,
            axis=1,
            block_size=node["block_size"],
        )
        y = op("MatMul", node.x, op.transpose(rows, [1, 0]))
        return y + bias if (bias := node.optional(5)) else y

    def _in_place_of(self, packed: ir.Value, codes: Array) -> ir.Value:
        if packed not in self._unpacked:
            name = packed.name or ""
            self._unpacked[packed] = ir.val(name, const_value=ir.tensor(codes, name=name))
            self._model.graph.initializers[name] = self._unpacked[packed]
        return self._unpacked[packed]


def _scaled_product(op: Builder, node: Node) -> tuple[ir.Node, list[ir.Value]]:
    """Rewrites Cast(a · b) · (scale of a · scale of b), which dynamic quantisation writes."""
    cast = _only_user(node.y, "Cast")
    scaling = _only_user(cast.outputs[0], "Mul")
    factor = next(each for each in operands(scaling) if each is not cast.outputs[0])
    scales = [op.value(np.ones((), (factor.dtype or ir.DataType.FLOAT).numpy())), factor]
    if (product := factor.producer()) and is_standard(product, "Mul"):
        scales = operands(product)
        if scales[1].producer() is node.x.producer() is not None:
            scales.reverse()
    layer = INTEGER_PRODUCTS[node.source.op_type]
    inputs = [*(optional(node.source, index) for index in range(4)), *scales]
    view = Node(node.attributes, inputs, node.source, node.opset)
    a, b = (
        dequantized(op, view, Ports(each.codes, scale, each.zero, each.axis))
        for scale, each in enumerate((layer.a, layer.b), 4)
    )
    last, bias = _added_bias(scaling, node.input(1)) if layer.layer == "Conv" else (scaling, None)
    return last, [op(layer.layer, a, b, bias, **node.attributes)]


def _added_bias(scaling: ir.Node, filters: ir.Value) -> tuple[ir.Node, ir.Value | None]:
    """Returns the Add of a convolution's reshaped bias and that bias, or else `scaling` alone."""
    y, sizes = scaling.outputs[0], shape_of(filters) or (None, None)
    add = y.consumers()[0] if has_one_use(y) and not y.is_graph_output() else None
    if add and is_standard(add, "Add") and (reshape := operand(add, 1).producer()):
        per_channel = shape_of(reshape.outputs[0]) == (1, sizes[0], *[1] * (len(sizes) - 2))
        bias = optional(reshape, 0) if per_channel and is_standard(reshape, "Reshape") else None
        if bias and bias.is_initializer() and shape_of(bias) == sizes[:1]:
            return add, bias
    return scaling, None


def _only_user(value: ir.Value, op_type: str) -> ir.Node:
    users = value.consumers()
    if value.is_graph_output() or len(value.uses()) != 1 or not is_standard(users[0], op_type):
        raise Declined("no Cast and Mul scale its integer sums")
    return users[0]
