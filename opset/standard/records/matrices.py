"""Matrix products.

The fast form of a product with a matrix is a 1x1 convolution, with one image for each row. A·Bᵀ is
the forward direction, A·B the data gradient and Aᵀ·B the weight gradient. So a linear layer and
both its gradients read the weights as they are stored. An A with three to five axes is a batch of
channels-last images as it is, so no Reshape stands between the product and what could fuse into it.

A product of widened bf16 or fp16 factors becomes a convolution in that type, if that rounds alike.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgrad.opset.conv.operators import CONV_DGRAD, CONV_FPROP, CONV_WGRAD
from ortgrad.opset.core.builder import FIRST_OPSET_WITH_ALLOWZERO, Builder, is_spellable
from ortgrad.opset.core.errors import Declined, decline_if
from ortgrad.opset.core.numerics import FLOAT32, NARROW_TYPES, Array
from ortgrad.opset.core.shapes import Shape, agree, broadcast
from ortgrad.opset.core.sums import roundoff_of_products
from ortgrad.opset.core.traits import Trait
from ortgrad.opset.pointwise.operations import STEP
from ortgrad.opset.standard import bounds, mixing, shape_rules
from ortgrad.opset.standard.bounds import Bound, Evaluation
from ortgrad.opset.standard.call import Gradients, Node
from ortgrad.opset.standard.gradient_builder import GradientBuilder
from ortgrad.opset.standard.record import Record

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
        # Like a convolution's, a narrow layer's data gradient is narrow before others join it.
        da = op.cast(da, a.dtype) if a.dtype == b.dtype and a.dtype in NARROW_TYPES else da
        return [da, op("Gemm", op("Flatten", a, axis=-1), op("Flatten", dy, axis=-1), transA=1)]
    db = op("MatMul", _transposed(op, a, len(a_sizes)), dy)
    batch = op.sizes(node.y)[:-2]
    return [
        op.unbroadcast(da, batch + a_sizes[-2:], a),
        op.unbroadcast(db, batch + b_sizes[-2:], b),
    ]


class _Factor(NamedTuple):
    value: ir.Value  # The tensor as it is stored.
    transposed: bool  # Whether the product transposes it.


def _cast_source(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    return node.inputs[0] if node and node.op_type == "Cast" and node.domain in ("", STEP) else None


def _untransposed(op: Builder, factor: _Factor) -> _Factor:
    node = factor.value.producer()
    turns = node and (node.domain, node.op_type) == ("", "Transpose") and op.rank(factor.value) == 2
    if node and turns and tuple(node.attributes.get_ints("perm", (1, 0))) == (1, 0):
        return _Factor(node.inputs[0] or factor.value, not factor.transposed)
    return factor


def _narrow_filter(op: Builder, factor: _Factor, dtype: ir.DataType) -> _Factor | None:
    """Returns the weights before they were rounded to `dtype`, which the convolution then does."""
    array = op.contents(factor.value)
    with np.errstate(over="ignore"):
        rounded = array is not None and np.array_equal(array.astype(dtype.numpy()), array)
    while True:
        source = _cast_source(factor.value)
        if source is not None and source.dtype in (FLOAT32, dtype):
            factor = factor._replace(value=source)
            rounded = rounded or source.dtype == dtype
        elif (before := _untransposed(op, factor)) is not factor:
            factor = before
        else:
            return factor if rounded else None


def _factors(op: Builder, node: Node, *, is_last: bool) -> tuple[_Factor, _Factor]:
    """Returns narrow factors, if a narrow convolution rounds nothing that the graph does not.

    That needs the product to be the last thing that the node does.
    """
    a = _Factor(node.x, bool(node.attributes.get("transA")))
    b = _Factor(node.input(1), bool(node.attributes.get("transB")))
    decline_if(not a.value.dtype == b.value.dtype == FLOAT32, "it is not float32")
    x, other = _cast_source(a.value), _cast_source(b.value)
    if x is not None and x.dtype is not None and x.dtype in NARROW_TYPES:
        narrow = _untransposed(op, a._replace(value=x))
        if narrow.transposed and other is not None and other.dtype == x.dtype:
            return narrow, _untransposed(op, b._replace(value=other))
        results = (user.outputs[0] for user in node.y.consumers() if user.outputs)
        rounded = sum(_cast_source(y) is node.y and y.dtype == x.dtype for y in results)
        alike = is_last and not narrow.transposed and rounded == len(node.y.consumers())
        if alike and (weights := _narrow_filter(op, b, x.dtype)):
            return narrow, weights
    return _untransposed(op, a), _untransposed(op, b)


def _fixed_shape(op: Builder, value: ir.Value) -> Shape:
    shape = op.known(value).shape or ()
    width = shape[-1] if len(shape) >= 2 else None
    decline_if(not isinstance(width, int) or width == 0, "its width is not fixed")
    return shape


def _as_images(op: Builder, value: ir.Value) -> ir.Value:
    *rows, width = op.known(value).shape or ()
    if len(rows) == 1 and rows != [0]:
        return op.reshape(value, (rows[0], 1, width))
    assert isinstance(width, int)
    return op("Reshape", value, [-1, 1, width])


def _product(op: Builder, node: Node, bias: ir.Value | None, *, is_last: bool = True) -> ir.Value:
    (a, turn_a), (b, turn_b) = _factors(op, node, is_last=is_last)
    a_shape, b_shape = _fixed_shape(op, a), _fixed_shape(op, b)
    decline_if(len(b_shape) != 2 or (turn_a and turn_b), "no convolution has this form")
    decline_if(node.source.op_type == "Gemm" and len(a_shape) != 2, "A is not a matrix")
    rows, depth = (a_shape[1:], a_shape[0]) if turn_a else (a_shape[:-1], a_shape[-1])
    inner, columns = b_shape[::-1] if turn_b else b_shape
    if not isinstance(columns, int) or columns == 0 or not agree(depth, inner):
        raise Declined("the shapes do not fit")
    shape = (*rows, columns)
    spatial = a_shape[1:-1]
    as_it_is = (
        0 not in spatial and 1 <= len(spatial) <= _MOST_SPATIAL_AXES and is_spellable(b_shape)
    )
    old = node.opset < FIRST_OPSET_WITH_ALLOWZERO
    decline_if(old and not (as_it_is or is_spellable(shape)), "its opset is too old")

    if op.contents(b) is not None and not (turn_a or turn_b):
        b, turn_b = op("Transpose", b, perm=[1, 0]), True
    if as_it_is:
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

    if is_spellable(shape) or op.known(y).shape == shape:
        y = op.reshape(y, shape)
    else:
        leading = op("Gather", op("Shape", a), list(range(len(rows))))
        y = op("Reshape", y, op("Concat", leading, [columns], axis=0), allowzero=1)
    if y.dtype in NARROW_TYPES:
        return op.step("Cast", y, dtype=FLOAT32)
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
    y = _product(op, node, None, is_last=alpha == 1 and c is None)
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
