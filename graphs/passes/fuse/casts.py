"""Lets our operators read and write narrow types themselves, in place of the Casts around them.

Every value is still rounded exactly where it was.
"""

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, has_one_use, is_step, operand
from ortgrad.graphs.passes.emitter import set_attributes
from ortgrad.opset.internal.linear import LINEAR_INTERP
from ortgrad.opset.internal.pointwise import REDUCE
from ortgrad.opset.internal.pool import POOL
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.numerics import FLOAT32, NARROW_TYPES
from ortgrad.opset.operator import Role
from ortgrad.opset.shapes import Known
from ortgrad.opset.table import operator_of


def absorb_casts(editor: Editor, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        source = value and _before_cast(value)
        if value and source and _can_read(editor, node, index, source):
            editor.set_input(node, index, source)
    if is_step(node, "Cast"):
        _remove_cast(editor, node)


def _before_cast(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node and is_step(node, "Cast") else None


def _can_read(editor: Editor, node: ir.Node, index: int, source: ir.Value) -> bool:
    operator, dtype = operator_of(node), operand(node, index).dtype
    port = operator and operator.inputs[index]
    if node.domain == STEP or (port and port.role is Role.ANY):
        return dtype == FLOAT32
    # A convolution rounds a float32 filter to its data's type, as the Cast did.
    return port is not None and port.name == "W" and source.dtype == FLOAT32


def _remove_cast(editor: Editor, cast: ir.Node) -> None:
    x, dtype = operand(cast, 0), cast.outputs[0].dtype
    producer = x.producer()
    if x.dtype == dtype:
        editor.replace(cast, x)
        return
    narrows = dtype in NARROW_TYPES and x.dtype == FLOAT32 and has_one_use(x)
    if producer and dtype and narrows and _write_as(editor, producer, dtype):
        editor.absorb(producer, cast)


def _write_as(editor: Editor, node: ir.Node, dtype: ir.DataType) -> bool:
    operator = operator_of(node)
    if operator is REDUCE:
        set_attributes(node, types=[int(dtype)])
        return True
    if operator is POOL or operator is LINEAR_INTERP:
        source = _before_cast(operand(node, 0))
        if source is not None and source.dtype == dtype:
            editor.set_input(node, 0, source)
            return True
    if is_step(node, "Min"):
        _narrow_lower_bound(editor, operand(node, 0), dtype)
    return node.domain == STEP


def _narrow_lower_bound(editor: Editor, value: ir.Value, dtype: ir.DataType) -> None:
    """Rounding keeps order, so both halves of a Clip may round, and then each can fuse."""
    if is_step(value.producer(), "Max") and has_one_use(value) and value.dtype == FLOAT32:
        value.type, editor.known[value] = ir.TensorType(dtype), Known(dtype, editor.shape(value))
