"""Moves each Expand behind the steps that read it, until one of them broadcasts anyway."""

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, is_standard, operand, operands
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.opset.internal.program_operations import STEP
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.shapes import Known


def delay_expand(editor: Editor, node: ir.Node) -> None:
    if node.domain != STEP:
        return
    inputs, y = operands(node), node.outputs[0]
    for index, value in enumerate(inputs):
        expand = value.producer()
        if (
            expand
            and is_standard(expand, "Expand")
            and editor.shape(operand(expand, 0)) is not None
        ):
            inputs[index] = operand(expand, 0)
            op = Emitter(editor, node)
            result = op.step(node.op_type, *inputs, dtype=y.dtype)
            if not editor.same_shape(result, y):
                result = op("Expand", result, operand(expand, 1))
                editor.known[result] = editor.known[y]
            editor.replace(node, result)
            return


def widen_expand(editor: Editor, node: ir.Node) -> None:
    """ORT's CPU has no bf16 Expand, so one that is left over runs in float32."""
    if is_standard(node, "Expand") and (y := node.outputs[0]).dtype == ir.DataType.BFLOAT16:
        op = Emitter(editor, node)
        full = op("Expand", op.step("Cast", operand(node, 0), dtype=FLOAT32), operand(node, 1))
        editor.known[full] = Known(FLOAT32, editor.shape(y))
        editor.replace(node, op.step("Cast", full, dtype=y.dtype))
