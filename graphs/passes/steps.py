"""Steps are the single operations of a program, as nodes of their own between the passes."""

import onnx_ir as ir

from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.pointwise.operators import REDUCE

# The input of a Reduce that may give the shape of its result.
SHAPE_PORT = len(REDUCE.inputs) - 1


def is_step(node: ir.Node | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain == STEP
