"""What is known of one node's outputs, from what is known of its inputs.

Fusion must prove that two shapes are equal, so nothing here rests on the shapes that a file
declares. Short integer lists are followed too, with a name for each size that is not fixed.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.graphs.passes.folding import MOVES, fold
from ortgrad.graphs.passes.sizes import Sizes, split_sizes
from ortgrad.opset.conv_problem import SAME_MODES, ConvProblem
from ortgrad.opset.errors import blame
from ortgrad.opset.internal.program_operations import OPERATIONS
from ortgrad.opset.internal.program_operations import STEP as STEP
from ortgrad.opset.numerics import FLOAT32, Array
from ortgrad.opset.operator import Attributes, Operator
from ortgrad.opset.shapes import LONGEST_LIST, Dim, Known, Shape, firmer, shape_of
from ortgrad.opset.table import attributes_of, describe, operator_of, subgraphs_of

_INT64 = ir.DataType.INT64
_FIRST_OPSET_THAT_COUNTS_WINDOWS_RIGHTLY = 22
_BROADCASTS = frozenset({*OPERATIONS, "Cast", "Clip", "HardSwish", "Relu", "Sum"})
Inputs = Sequence[Known | None]


def infer(node: ir.Node, inputs: Inputs, sizes: Sizes, opset: int) -> list[Known]:
    attributes = attributes_of(node)
    if operator := operator_of(node):
        with blame(describe(node)):
            found = _ours(operator, attributes, inputs, sizes)
    elif node.domain == STEP or (node.domain == "" and _only_broadcasts(node)):
        shape = sizes.broadcast(each.shape for each in inputs if each)
        found = [Known(node.outputs[0].dtype, shape)]
    elif node.domain == "" and not subgraphs_of(node):
        found = _from_lists(node.op_type, attributes, inputs, sizes) or _by_onnx(
            node, inputs, opset
        )
    else:
        found = list(map(declared, node.outputs))
    return [
        dataclasses.replace(each, shape=sizes.named(each.shape))
        if each.shape and None in each.shape
        else each
        for each in found
    ]


def declared(value: ir.Value) -> Known:
    """Only the type and the rank."""
    if not isinstance(value.type, ir.TensorType):
        return Known()
    return Known(value.dtype, None if value.shape is None else (None,) * len(value.shape))


def _only_broadcasts(node: ir.Node) -> bool:
    return node.op_type in _BROADCASTS and node.outputs[0].dtype is not None


def _ours(operator: Operator, attributes: Attributes, inputs: Inputs, sizes: Sizes) -> list[Known]:
    found = operator.infer(attributes, inputs)
    if (shape := found[0].shape) is None:
        return found
    if operator.name.endswith("ConvFprop"):
        shape = _convolved(operator.bind(attributes, inputs).attributes, inputs, shape, sizes)
    elif operator.name.endswith("ConvDgrad") and inputs[2] and inputs[2].values:
        shape = tuple(map(firmer, inputs[2].values, shape))
    return [Known(found[0].dtype, shape), *found[1:]]


def _convolved(attributes: Attributes, inputs: Inputs, y: Shape, sizes: Sizes) -> Shape:
    x, w = (each.shape if each else None for each in inputs[:2])
    problem = ConvProblem.of(attributes, len(y) - 2)
    kernel = problem.kernel_shape or problem.for_filter.split("W", w)[2]
    batch, filters, known = problem.split("Y", y)
    outputs = list(known)
    for index, (axis, size) in enumerate(zip(problem.axes, problem.split("X", x)[2], strict=True)):
        if isinstance(size, str) and isinstance(taps := kernel[index], int):
            same = axis.auto_pad in SAME_MODES
            margin = -1 if same else sum(axis.pads) - axis.reach(taps)
            outputs[index] = sizes.quotient(size, margin + axis.stride, axis.stride)
    return problem.join(batch, filters, outputs)


def _from_lists(op_type: str, attributes: Attributes, inputs: Inputs, sizes: Sizes) -> list[Known]:
    """The operators that make, move or consume lists of sizes. Empty if there is no answer."""
    first = inputs[0] if inputs else None
    if first is None:
        return []
    if op_type == "Shape" and first.shape is not None:
        values = first.shape[attributes.get("start", 0) : attributes.get("end")]
        return [Known(_INT64, (len(values),), values)]
    if op_type in MOVES and first.dtype == _INT64 and all(e and e.values for e in inputs):
        arrays = [_as_array(each) for each in inputs if each]
        result = fold(op_type, attributes, arrays)
        if result is not None and result.ndim <= 1 and result.size <= LONGEST_LIST:
            return [Known(_INT64, result.shape, tuple(result.ravel().tolist()))]
    if op_type == "Flatten" and first.shape is not None:
        axis = attributes.get("axis", 1)
        if abs(axis) <= len(first.shape):
            return [
                Known(first.dtype, (_product(first.shape[:axis]), _product(first.shape[axis:])))
            ]
    if op_type == "ConstantOfShape" and first.values is not None:
        return [
            Known(attributes["value"].dtype if "value" in attributes else FLOAT32, first.values)
        ]
    if op_type not in ("Expand", "Reshape") or not inputs[1] or inputs[1].values is None:
        return []
    if op_type == "Expand":
        return [Known(first.dtype, sizes.broadcast([first.shape, inputs[1].values]))]
    copies = not attributes.get("allowzero")
    return [Known(first.dtype, _reshaped(first.shape, inputs[1].values, copies))]


def _as_array(known: Known) -> Array:
    return np.array(known.values, object).reshape(-1 if known.shape else ())


def _product(shape: Shape) -> Dim:
    fixed, names = split_sizes(shape)
    return fixed if not names else names[0] if (fixed, len(names)) == (1, 1) else None


def _reshaped(x: Shape | None, target: Shape, zero_copies: bool) -> Shape:
    result = list(target)
    for axis, size in enumerate(target if zero_copies else ()):
        own = x[axis] if x is not None and axis < len(x) else None
        if size == 0:
            result[axis] = own
        elif isinstance(size, str) and size != own:  # It may turn out to be 0.
            result[axis] = None
    if -1 in result and x is not None and None not in result:
        (have, names), (used, taken) = split_sizes(x), split_sizes(n for n in result if n != -1)
        if used > 0 and have % used == 0 and len(set(names)) == len(names) and {*taken} <= {*names}:
            result[result.index(-1)] = _product((have // used, *({*names} - {*taken})))
    return tuple(None if isinstance(size, int) and size < 0 else size for size in result)


def _by_onnx(node: ir.Node, inputs: Inputs, opset: int) -> list[Known]:
    if node.attributes.get_int("ceil_mode"):
        opset = max(opset, _FIRST_OPSET_THAT_COUNTS_WINDOWS_RIGHTLY)
    types, data = {}, {}
    for value, known in zip(node.inputs, inputs, strict=True):
        if value is None or known is None or not value.name:
            continue
        if known.dtype is None:
            return list(map(declared, node.outputs))
        types[value.name] = onnx.helper.make_tensor_type_proto(known.dtype, known.shape)
        if known.values is not None and value.const_value is not None:
            data[value.name] = onnx.numpy_helper.from_array(value.const_value.numpy())
    try:
        schema, proto = onnx.defs.get_schema(node.op_type, opset), ir.serde.serialize_node(node)
        imports = [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        found = {}
    return [_read(found.get(value.name or ""), value) for value in node.outputs]


def _read(proto: onnx.TypeProto | None, value: ir.Value) -> Known:
    if proto is None or not proto.tensor_type.elem_type:
        return declared(value)
    dtype, shape = proto.tensor_type.elem_type, ir.serde.deserialize_type_proto_for_shape(proto)
    return Known(ir.DataType(dtype), shape_of(ir.Value(shape=shape)))
