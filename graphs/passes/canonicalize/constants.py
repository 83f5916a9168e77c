"""Constant folding: f(c₁, …, cₙ) → c.

A short tensor whose elements shape analysis knows is a constant too, whatever it was computed from.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant, is_constant, operand, operands
from ortgrad.graphs.ir.folding import fold
from ortgrad.graphs.passes.base import Pass
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.table import attributes_of, has_trait, operator_of, read_inputs
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard.call import Call
from ortgrad.opset.standard.reference.quantized.linear import dequantize
from ortgrad.opset.standard.shape_rules import MALFORMED


class ConstantFolding(Pass):
    def order(self) -> Iterator[ir.Node]:
        """Infers each node's shapes on the way, since they can depend on what was just folded."""
        for node in super().order():
            if node.graph is not None and node.outputs:
                self.editor.infer(node)
                yield node

    def matches(self, node: ir.Node) -> bool:
        if node.domain != "" or len(node.outputs) != 1:
            return False
        if node.op_type == "Constant" or self.editor.analysis.constant(node.outputs[0]) is not None:
            return True
        read = [value for value in read_inputs(node) if value is not None]
        return bool(read) and all(map(is_constant, read))

    def rewrite(self, node: ir.Node) -> None:
        editor, y = self.editor, node.outputs[0]
        result = editor.analysis.constant(y)
        if result is None and node.op_type == "Constant":
            decline_if("sparse_value" in node.attributes, "it is sparse")
            if (tensor := ir.convenience.get_const_tensor(y)) is None:
                raise Declined("it has no value")
            editor.replace(node, editor.add_initializer(tensor, y.name or ""))
            return
        if y.dtype is None or y.dtype == ir.DataType.STRING:
            raise Declined("its result is not known to be numeric")
        if has_trait(node, Trait.DEQUANTIZES):
            result = _dequantized_weight(node)
        elif result is None and node.op_type == "CastLike":
            result = fold("Cast", {"to": int(y.dtype)}, [constant(operand(node, 0))])
        elif result is None and all(map(is_constant, operands(node))):
            result = fold(node.op_type, attributes_of(node), list(map(constant, node.inputs)))
        if result is None:
            raise Declined("it is left for ORT to fold")
        editor.replace(node, editor.add_constant(result))


def _dequantized_weight(node: ir.Node) -> Array:
    """ORT never folds these, so that it can fuse them. Our nodes pack a constant filter once."""
    y = node.outputs[0]
    decline_if(not all(map(operator_of, y.consumers())), "ORT may fuse it into its user")
    decline_if(y.dtype != FLOAT32, "it is not float32")
    try:
        (result,) = dequantize(Call(attributes_of(node), list(map(constant, node.inputs)), 0, 1))
    except MALFORMED as error:
        raise Declined("its scale does not fit") from error
    decline_if(result.shape != operand(node, 0).shape, "its scale does not fit")
    return np.asarray(result, np.float32)
