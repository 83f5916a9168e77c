"""Matrix products.

The fast form of a product with a matrix is a 1x1 convolution, with one image for each row. A·Bᵀ is
the forward direction, A·B the data gradient and Aᵀ·B the weight gradient. So a linear layer and
both its gradients read the weights as they are stored. An A with three to five axes is a batch of
channels-last images as it is, so no Reshape stands between the product and what could fuse into it.
"""

import numpy as np
import onnx_ir as ir

from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.core.builder import Builder, is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32, Array
from ortgrad.opset.core.shapes import Shape, agree, broadcast
from ortgrad.opset.core.sums import roundoff_of_products
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.standard import bounds, mixing, shape_rules
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record

_FIRST_OPSET_WITH_ALLOWZERO = 14
_MOST_SPATIAL_AXES = 3


def _gemm_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    a, b, alpha = node.x, node.input(1), node.pick("alpha")
    flip_a, flip_b = (int(bool(node.attributes.get(name))) for name in ("transA", "transB"))
    if flip_a:
        da = op("Gemm", b, dy, transA=flip_b, transB=1, **alpha)
    else:
        da = op("Gemm", dy, b, transB=1 - flip_b, **alpha)
    if flip_b:
        db = op("Gemm", dy, a, transA=1, transB=flip_a, **alpha)
    else:
        db = op("Gemm", a, dy, transA=1 - flip_a, **alpha)
    if (c := node.optional(2)) is None:
        return [da, db]
    dc, beta = op.sum_to(dy, c), node.attributes.get("beta", 1.0)
    return [da, db, dc if beta == 1 else dc * beta]


def _transposed(op: GradientBuilder, matrices: ir.Value, rank: int) -> ir.Value:
    return op("Transpose", matrices, perm=[*range(rank - 2), rank - 1, rank - 2])


def _matmul_gradient(op: GradientBuilder, node: Node, dy: ir.Value) -> Gradients:
    a, b = node.x, node.input(1)
    a_sizes, b_sizes = op.sizes(a), op.sizes(b)
    if len(b_sizes) == 1:
        expanded = op("Unsqueeze", dy, [-1])
        db = op.sum(expanded * a, range(len(a_sizes) - 1), keepdims=0)
        return [expanded * b, db]
    if len(a_sizes) == 1:
        expanded, rank = op("Unsqueeze", dy, [-2]), len(b_sizes)
        da = op.sum(expanded * b, [*range(rank - 2), rank - 1], keepdims=0)
        return [da, expanded * op("Unsqueeze", a, [1])]
    if len(a_sizes) == len(b_sizes) == 2:
        return _gemm_gradient(op, node, dy)
    da = op("MatMul", dy, _transposed(op, b, len(b_sizes)))
    if len(b_sizes) == 2:  # One product over all rows, instead of one for each batch and a sum.
        return [da, op("Gemm", op("Flatten", a, axis=-1), op("Flatten", dy, axis=-1), transA=1)]
    db = op("MatMul", _transposed(op, a, len(a_sizes)), dy)
    batch = op.sizes(node.y)[:-2]
    return [
        op.unbroadcast(da, batch + a_sizes[-2:], a),
        op.unbroadcast(db, batch + b_sizes[-2:], b),
    ]


def _factor(op: Builder, value: ir.Value, transposed: bool) -> tuple[ir.Value, bool, Shape]:
    """Returns the tensor as it is stored, whether the product transposes it, and its shape."""
    source = value.producer()
    turns = source and (source.domain, source.op_type) == ("", "Transpose") and op.rank(value) == 2
    if source and turns and tuple(source.attributes.get_ints("perm", (1, 0))) == (1, 0):
        value, transposed = source.inputs[0] or value, not transposed
    shape = op.known(value).shape or ()
    width = shape[-1] if len(shape) >= 2 else None
    decline_if(
        value.dtype != FLOAT32 or not isinstance(width, int) or width == 0, "its width is not fixed"
    )
    return value, transposed, shape


def _as_images(op: Builder, value: ir.Value) -> ir.Value:
    *rows, width = op.known(value).shape or ()
    if len(rows) == 1 and rows != [0]:
        return op.reshape(value, (rows[0], 1, width))
    assert isinstance(width, int)
    return op("Reshape", value, [-1, 1, width])


def _product(op: Builder, node: Node, bias: ir.Value | None) -> ir.Value:
    a, turn_a, a_shape = _factor(op, node.x, bool(node.attributes.get("transA")))
    b, turn_b, b_shape = _factor(op, node.input(1), bool(node.attributes.get("transB")))
    decline_if(len(b_shape) != 2 or (turn_a and turn_b), "no convolution has this form")
    decline_if(node.source.op_type == "Gemm" and len(a_shape) != 2, "A is not a matrix")
    rows, depth = (a_shape[1:], a_shape[0]) if turn_a else (a_shape[:-1], a_shape[-1])
    inner, columns = b_shape[::-1] if turn_b else b_shape
    if not isinstance(columns, int) or columns == 0 or not agree(depth, inner):
        raise Declined("the shapes do not fit")
    shape = (*rows, columns)
    decline_if(
        not is_spellable(shape) and node.opset < _FIRST_OPSET_WITH_ALLOWZERO, "its opset is too old"
    )

    if op.contents(b) is not None and not (turn_a or turn_b):
        b, turn_b = op("Transpose", b, perm=[1, 0]), True
    spatial = a_shape[1:-1]
    fixed = all(isinstance(size, int) and size > 0 for size in spatial)
    if fixed and 1 <= len(spatial) <= _MOST_SPATIAL_AXES and is_spellable(b_shape):
        x, w = a, op.reshape(b, (*op.sizes(b)[:1], *[1] * len(spatial), op.sizes(b)[1]))
    else:
        x, w, spatial = _as_images(op, a), _as_images(op, b), (1,)
    attributes = {"kernel_shape": [1] * len(spatial), "channels_last": 1}
    if turn_a:
        (y,) = op.ours(CONV_WGRAD, [x, w], attributes)
    elif turn_b:
        (y,) = op.ours(CONV_FPROP, [x, w, bias], attributes)
    else:
        leading = op("Gather", op("Shape", x), list(range(1 + len(spatial))))
        x_shape = op("Concat", leading, [columns], axis=0)
        (y,) = op.ours(CONV_DGRAD, [x, w, x_shape, bias], attributes)

    if is_spellable(shape):
        y = op.reshape(y, shape)
    else:
        leading = op("Gather", op("Shape", a), list(range(len(rows))))
        y = op("Reshape", y, op("Concat", leading, [columns], axis=0), allowzero=1)
    return op.step("Add", y, bias) if turn_a and bias else y


def _fast_gemm(op: Builder, node: Node) -> ir.Value:
    alpha, beta = (node.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    c = node.optional(2) if beta != 0 else None
    if c is not None:
        shape, given = op.known(node.y).shape, op.known(c).shape
        fits = shape is not None and broadcast([shape, given]) == shape
        decline_if(c.dtype != FLOAT32 or not fits, "C may not broadcast")
        if shape and given == shape[1:] and alpha == beta == 1:
            return _product(op, node, c)
    y = _product(op, node, None)
    y = y if alpha == 1 else op.step("Mul", y, alpha)
    if c is None:
        return y
    return op.step("Add", y, c if beta == 1 else op.step("Mul", c, beta))


def product_roundoff(node: Evaluation) -> Array:
    """Bounds Gemm or MatMul, relative to the sizes of the terms. Alpha and beta round too."""
    a, b = node.input(0), node.input(1)
    a = a.T if node.attributes.get("transA") else np.atleast_2d(a)
    b = b.T if node.attributes.get("transB") else b[:, None] if b.ndim == 1 else b
    relative = roundoff_of_products(a, b, extra=3)
    return relative.reshape(node.outputs[0].shape) if relative.ndim else relative


def _product_error(node: Evaluation) -> list[Array]:
    """Bounds the product and C apart, because a negative alpha or beta would cancel their sizes."""
    a, b = np.abs(node.input(0)), np.abs(node.input(1))
    sizes = np.abs(node.run([a, b])[0])
    if node.optional(2) is not None:
        sizes = sizes + np.abs(node.attributes.get("beta", 1) * node.input(2))
    return [product_roundoff(node) * sizes]


RECORDS = (
    Record(
        "Gemm",
        Trait.CONTRACTS | Trait.FAST_IN_ORT,
        parameters={0: "weight", 1: "weight", 2: "bias"},
        mixes=mixing.gemm,
        gradient=_gemm_gradient,
        fast=_fast_gemm,
        bound=Bound(_product_error, bounds.by_products),
        example={"A": (3, 5), "B": (5, 4)},
    ),
    Record(
        "MatMul",
        Trait.CONTRACTS | Trait.FAST_IN_ORT,
        parameters={0: "weight", 1: "weight"},
        shape_rule=shape_rules.matmul,
        mixes=mixing.matmul,
        gradient=_matmul_gradient,
        fast=lambda op, node: _product(op, node, None),
        bound=Bound(_product_error, bounds.by_products),
        example={"B": (4, 5)},
    ),
)
