"""Keeps ORT's products of uint8 data and int8 weights from saturating.

On x86 CPUs without VNNI, ORT adds each pair of such products in 16 bits, which two large ones
overflow. Products of two uint8 operands are exact, so 128 is added to the weight and to its zero
point. ORT's setting `session.x64quantprecision` does the same, but with it a model does not load if
its data is int8 or its layers share a weight or a zero point, and it misses opset 21.
"""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from ortgrad.graphs.ir.editing import operand, optional, set_attributes, set_input
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.opset.core.builder import Builder, Names
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import has_trait, record_of
from ortgrad.opset.core.traits import Trait

# Two products of 255 and a weight up to this size fit 16 bits.
_LARGEST_SAFE_WEIGHT = 64
_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8

_PROBE = """<ir_version: 8, opset_import: ["": 13]>
probe (uint8[4, 16] a, int8[16, 16] b) => (int32[4, 16] y) { y = MatMulInteger(a, b) }"""


@functools.cache
def cpu_saturates() -> bool:
    """Whether ORT gets the largest products of uint8 and int8 wrong on this machine."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {"a": np.full((4, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    return bool((session.run(None, feeds)[0] != 16 * 255 * 127).any())


def may_saturate(node: ir.Node) -> bool:
    """Whether the node multiplies int8 weights of full range by uint8 data, or ORT may make it so.

    ORT fuses a DequantizeLinear into the product that reads it, and makes that one's data uint8.
    """
    if has_trait(node, Trait.DEQUANTIZES):
        uses = node.outputs[0].uses()
        multiplies = any(at == 1 and has_trait(user, Trait.CONTRACTS) for user, at in uses)
    else:
        data = optional(node, 0)
        multiplies = data is not None and data.dtype != _INT8
    return multiplies and any(_is_large(optional(node, at)) for at, _ in _weight_ports(node))


def shift_to_unsigned(node: ir.Node, names: Names) -> None:
    """Gives a node that may saturate its weights as uint8."""
    if _shift_at_source(node, names):
        return
    op = Builder(node, names)
    for codes, zero in _weight_ports(node):
        node.replace_input_with(codes, _unsigned(op, operand(node, codes)))
        set_input(node, zero, _unsigned_zero(op, node, zero))


def _weight_ports(node: ir.Node) -> tuple[tuple[int, int], ...]:
    return ((0, 2),) if has_trait(node, Trait.DEQUANTIZES) else record_of(node).integer_weights


def _is_large(codes: ir.Value | None) -> bool:
    if codes is None or codes.dtype != _INT8:
        return False
    array = fold_value(codes)
    return (
        array is None
        or max(array.max(initial=0), -int(array.min(initial=0))) > _LARGEST_SAFE_WEIGHT
    )


def _shift_at_source(node: ir.Node, names: Names) -> bool:
    """Has a QuantizeLinear give uint8 itself if its users all dequantise, so it still fuses."""
    codes = operand(node, _weight_ports(node)[0][0])
    source, users = codes.producer(), codes.consumers()
    alone = not codes.is_graph_output() and all(has_trait(n, Trait.DEQUANTIZES) for n in users)
    if source is None or not alone or not has_trait(source, Trait.QUANTIZES):
        return False
    for each in (source, *users):
        set_input(each, 2, _unsigned_zero(Builder(each, names), each, 2))
    if "output_dtype" in source.attributes:
        set_attributes(source, output_dtype=int(_UINT8))
    codes.type = ir.TensorType(_UINT8)
    return True


def _unsigned(op: Builder, codes: ir.Value) -> ir.Value:
    if (array := fold_value(codes)) is not None:
        return op.value(np.asarray(array.astype(np.int16) + 128, np.uint8))
    return op.cast(op("Add", op.cast(codes, ir.DataType.INT32), np.array(128, np.int32)), _UINT8)


def _unsigned_zero(op: Builder, node: ir.Node, index: int) -> ir.Value:
    """Shifts a zero point. If there is none, the new one has the shape of the weight's scale."""
    if (zero := optional(node, index)) is not None:
        return _unsigned(op, zero)
    middle = np.array(128, np.uint8)
    if not has_trait(node, Trait.QUANTIZES | Trait.DEQUANTIZES) or shape_of(operand(node, 1)) == ():
        return op.value(middle)
    return op("Expand", middle, op("Shape", operand(node, 1)))
