"""Writes a product with a matrix as a 1x1 convolution, with one image for each row.

A·Bᵀ is the forward direction, A·B the data gradient and Aᵀ·B the weight gradient. So a linear
layer and both its gradients read the weights as they are stored.
"""

from collections.abc import Callable

import onnx_ir as ir

from ortgrad.graphs.ir.editing import is_constant, is_standard, operand
from ortgrad.graphs.mapping.rule import Declined, Source, decline_if
from ortgrad.graphs.passes.canonicalize.identities import permutation
from ortgrad.graphs.passes.emitter import Emitter, is_spellable
from ortgrad.opset.conv import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.shapes import Known, Shape, agree, broadcast

_FIRST_OPSET_WITH_ALLOWZERO = 14


def _factor(op: Emitter, value: ir.Value, transposed: bool) -> tuple[ir.Value, bool, Shape]:
    """The tensor as it is stored, whether the product transposes it, and its shape."""
    source = value.producer()
    if source and is_standard(source, "Transpose") and permutation(op.editor, source) == [1, 0]:
        value, transposed = operand(source, 0), not transposed
    shape = op.editor.shape(value) or ()
    width = shape[-1] if len(shape) >= 2 else None
    decline_if(value.dtype != FLOAT32 or not isinstance(width, int) or width == 0, "no fixed width")
    return value, transposed, shape


def _as_images(op: Emitter, value: ir.Value) -> ir.Value:
    *rows, width = op.editor.shape(value) or ()
    if len(rows) == 1 and rows != [0]:
        return op.reshape(value, (rows[0], 1, width))
    assert isinstance(width, int)
    return op("Reshape", value, [-1, 1, width])


def _product(op: Emitter, source: Source, bias: ir.Value | None) -> ir.Value:
    a, turn_a, a_shape = _factor(op, source.input(0), bool(source.attributes.get("transA")))
    b, turn_b, b_shape = _factor(op, source.input(1), bool(source.attributes.get("transB")))
    decline_if(len(b_shape) != 2 or (turn_a and turn_b), "no convolution has this form")
    decline_if(source.node.op_type == "Gemm" and len(a_shape) != 2, "A is not a matrix")
    rows, depth = (a_shape[1:], a_shape[0]) if turn_a else (a_shape[:-1], a_shape[-1])
    inner, columns = b_shape[::-1] if turn_b else b_shape
    if not isinstance(columns, int) or columns == 0 or not agree(depth, inner):
        raise Declined("the shapes do not fit")
    shape = (*rows, columns)
    decline_if(not is_spellable(shape) and source.opset < _FIRST_OPSET_WITH_ALLOWZERO, "old opset")

    if is_constant(b) and not (turn_a or turn_b):
        b, turn_b = op("Transpose", b, perm=[1, 0]), True
    x, w = _as_images(op, a), _as_images(op, b)
    attributes = {"kernel_shape": [1], "channels_last": 1}
    if turn_a:
        (y,) = op.ours(CONV_WGRAD, [x, w], attributes)
    elif turn_b:
        (y,) = op.ours(CONV_FPROP, [x, w, bias], attributes)
    else:
        x_shape = op("Concat", op("Gather", op("Shape", x), [0]), [1, columns], axis=0)
        (y,) = op.ours(CONV_DGRAD, [x, w, x_shape, bias], attributes)

    if is_spellable(shape):
        y = op.reshape(y, shape)
    else:
        leading = op("Gather", op("Shape", a), list(range(len(rows))))
        y = op("Reshape", y, op("Concat", leading, [columns], axis=0), allowzero=1)
        op.editor.known[y] = Known(FLOAT32, shape)
    return op.step("Add", y, bias) if turn_a and bias else y


def _gemm(op: Emitter, source: Source) -> ir.Value:
    alpha, beta = (source.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    c = source.optional(2) if beta != 0 else None
    if c is not None:
        shape, given = op.editor.shape(source.node.outputs[0]), op.editor.shape(c)
        fits = shape is not None and broadcast([shape, given]) == shape
        decline_if(c.dtype != FLOAT32 or not fits, "C may not broadcast")
        if shape and given == shape[1:] and alpha == beta == 1:
            return _product(op, source, c)
    y = _product(op, source, None)
    y = y if alpha == 1 else op.step("Mul", y, alpha)
    if c is None:
        return y
    return op.step("Add", y, c if beta == 1 else op.step("Mul", c, beta))


RULES: dict[str, Callable[[Emitter, Source], ir.Value]] = {
    "Gemm": _gemm,
    "MatMul": lambda op, source: _product(op, source, None),
}
