"""FusedAttention and its gradient, on the views of views.py.

    S = alpha · Q · Kᵀ + bias + mask        with `fill`, S is that instead where the mask is 0
    P = Softmax(S)                          with `zero_nan`, a row of NaN becomes zeros
    Y = W · V                               W is P, or with `kept` it is Where(kept, gain · P, 0)

Q, K and V are viewed as [batch..., tokens, width]. The bias and the mask have the rank of S, and
everything broadcasts, except that K gives the number of keys. With `mask_repeats`, the mask is
tiled along the first axis, as that of Swin's windows is.

The gradient computes P anew. dQ, dK and dV are those of the views after broadcasting, each
transposed by its axes. `stack` holds an axis and three indices: dQ then has all three as its slices
along that new axis, and dK and dV are empty. So is dBias without a bias.
"""

from collections.abc import Callable

import onnx_ir as ir

from ortgrad.opset.core.builder import Builder
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.operator import INTERNAL_DOMAIN, Attribute, Operands, Operator, Port, Role
from ortgrad.opset.core.shapes import Shape, ValueInfo, agree, broadcast, expect_shape, show
from ortgrad.opset.pointwise.operators import reduce_to_shape
from ortgrad.opset.rows import attention_reference as reference
from ortgrad.opset.rows.attention_reference import GRADIENTS
from ortgrad.opset.rows.views import (
    axes_attribute,
    lower_view,
    stored_shape,
    view_attributes,
    viewed_shape,
)

# A GPU keeps a query's result in the registers of four threads, so its width is limited.
WIDEST_HEAD_ON_GPU = 128


def _addend_shape(node: Operands[ValueInfo], port: str, scores: Shape) -> Shape:
    """Checks a bias or a mask, and returns the shape that it broadcasts the scores with."""
    shape = node[port].shape
    shape = (None,) * len(scores) if shape is None else shape
    require(len(shape) == len(scores), f"{port} {show(shape)} must have rank {len(scores)}")
    fits = shape[-1] == 1 or agree(shape[-1], scores[-1])
    require(fits, f"{port} {show(shape)} does not broadcast with the scores {show(scores)}")
    if port == "bias" or not node.attributes["mask_repeats"]:
        return (*shape[:-1], 1)
    period, size = shape[0], scores[0]
    fits = period != 0 and not (isinstance(period, int) and isinstance(size, int) and size % period)
    require(fits, f"mask {show(shape)} does not repeat along the scores {show(scores)}")
    return (1, *shape[1:-1], 1)


def _broadcast(name: str, shape: Shape, scores: Shape) -> Shape:
    if (result := broadcast([scores, shape])) is None:
        raise InputError(f"{name} {show(shape)} does not broadcast with the scores {show(scores)}")
    return result


def _matrices(node: Operands[ValueInfo]) -> dict[str, Shape]:
    """Checks the inputs, and returns the shapes of Q, K, V and Y as matrices of the whole batch."""
    q, k, v = (viewed_shape(node, port, len(node.attributes["q_axes"])) for port in "QKV")
    require(agree(q[-1], k[-1]), f"Q {show(q)} and K {show(k)} must have one width")
    require(agree(k[-2], v[-2]), f"K {show(k)} and V {show(v)} must have as many tokens")
    require(len(q) > 2 or not node.attributes["mask_repeats"], "mask_repeats needs a batch")
    scores: Shape = (*q[:-1], k[-2])
    for name, shape in (("K", k), ("V", v)):
        scores = _broadcast(name, (*shape[:-2], 1, 1), scores)
    for name in filter(node.get, ("bias", "mask")):
        scores = _broadcast(name, _addend_shape(node, name, scores), scores)
    require("fill" not in node.inputs or "mask" in node.inputs, "fill needs a mask")
    expect_shape("fill", node.get("fill"), ())
    expect_shape("kept", kept := node.get("kept"), scores)
    require(not kept or kept.dtype in (None, ir.DataType.BOOL), "kept must be bool")
    *batch, queries, _ = scores
    sizes = {"Q": (queries, q[-1]), "K": k[-2:], "V": v[-2:], "Y": (queries, v[-1])}
    return {name: (*batch, *matrix) for name, matrix in sizes.items()}


def _shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    return [stored_shape(node.attributes, "Y", _matrices(node)["Y"])]


def _gradient_shapes(node: Operands[ValueInfo]) -> list[Shape | None]:
    matrices, stack = _matrices(node), node.attributes["stack"]
    rank, dbias = len(matrices["Y"]), node["bias"].shape if "bias" in node.inputs else (0,)
    expect_shape("the view of dY", ValueInfo(None, viewed_shape(node, "dY", rank)), matrices["Y"])
    shapes = [stored_shape(node.attributes, name, matrices[name[1]]) for name in GRADIENTS]
    if not stack:
        return [*shapes, dbias]
    valid = stack[0] < rank and sorted(stack[1:]) == [0, 1, 2]
    require(valid, f"stack {show(stack)} must be an axis below {rank} and an order of 0, 1 and 2")
    for other in shapes[1:]:
        both = f"{show(shapes[0])} and {show(other)}"
        require(all(map(agree, shapes[0], other)), f"cannot stack gradients of the shapes {both}")
    return [(*shapes[0][: stack[0]], 3, *shapes[0][stack[0] :]), (0,), (0,), dbias]


def _swapped(op: Builder, node: Operands[ir.Value], matrices: ir.Value) -> ir.Value:
    rank = len(node.attributes["q_axes"])
    return op.transpose(matrices, [*range(rank - 2), rank - 1, rank - 2])


def _masked(
    op: Builder,
    node: Operands[ir.Value],
    scores: ir.Value,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
) -> ir.Value:
    """Combines scores with the mask. If that repeats, their first axis is cut in two meanwhile."""
    mask = node["mask"]
    if not node.attributes["mask_repeats"]:
        return combine(scores, mask)
    shape, period = op("Shape", scores), op("Gather", op("Shape", mask), [0])
    first, end = op("Gather", shape, [0]), [len(node.attributes["q_axes"]) + 1]
    cut = op.concat(first / period, period, op("Slice", shape, [1], end))
    result = combine(op("Reshape", scores, cut, allowzero=1), mask)
    joined = op.concat(first, op("Slice", op("Shape", result), [2], end))
    return op("Reshape", result, joined, allowzero=1)


def _lower_softmax(op: Builder, node: Operands[ir.Value], q: ir.Value, k: ir.Value) -> ir.Value:
    def combine(scores: ir.Value, mask: ir.Value) -> ir.Value:
        fill = node.get("fill")
        return op("Where", op.cast(mask, ir.DataType.BOOL), scores, fill) if fill else scores + mask

    scores = op("MatMul", q, _swapped(op, node, k)) * node.attributes["alpha"]
    scores = scores + node["bias"] if "bias" in node.inputs else scores
    scores = _masked(op, node, scores, combine) if "mask" in node.inputs else scores
    return op("Softmax", scores, axis=-1)


def _guarded(op: Builder, node: Operands[ir.Value], softmax: ir.Value, value: ir.Value) -> ir.Value:
    return op("Where", op("IsNaN", softmax), 0.0, value) if node.attributes["zero_nan"] else value


def _dropped(op: Builder, node: Operands[ir.Value], value: ir.Value) -> ir.Value:
    kept = node.get("kept")
    return op("Where", kept, value * node.attributes["gain"], 0.0) if kept else value


def _lower(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    q, k, v = (lower_view(op, node, port) for port in "QKV")
    softmax = _lower_softmax(op, node, q, k)
    y = op("MatMul", _dropped(op, node, _guarded(op, node, softmax, softmax)), v)
    return [op.transpose(y, node.attributes["y_axes"])]


def _lower_gradient(op: Builder, node: Operands[ir.Value]) -> list[ir.Value]:
    def select(scores: ir.Value, mask: ir.Value) -> ir.Value:
        return op("Where", op.cast(mask, ir.DataType.BOOL), scores, 0.0)

    dy, q, k, v = (lower_view(op, node, port) for port in ("dY", *"QKV"))
    softmax, attributes = _lower_softmax(op, node, q, k), node.attributes
    dp = _dropped(op, node, op("MatMul", dy, _swapped(op, node, v)))
    p, dp = (_guarded(op, node, softmax, each) for each in (softmax, dp))
    ds = (dp - op.sum(dp * p, [-1])) * p
    ds = _masked(op, node, ds, select) if "fill" in node.inputs else ds
    scaled, rows = ds * attributes["alpha"], len(attributes["q_axes"]) - 2
    queries = op("Expand", q, op.concat(op("Gather", op("Shape", ds), [rows]), [1]))
    products = [
        op("MatMul", scaled, k),
        op("MatMul", _swapped(op, node, scaled), queries),
        op("MatMul", _swapped(op, node, _dropped(op, node, p)), dy),
    ]
    orders = (attributes[f"{name.lower()}_axes"] for name in GRADIENTS)
    results = list(map(op.transpose, products, orders))
    empty, bias = op("Expand", 0.0, [0]), node.get("bias")
    if stack := attributes["stack"]:
        parts = (op("Unsqueeze", results[stack[1:].index(at)], [stack[0]]) for at in range(3))
        results = [op("Concat", *parts, axis=stack[0]), empty, empty]
    return [*results, reduce_to_shape(op, "ReduceSum", ds, op("Shape", bias)) if bias else empty]


_INPUTS = (
    *(Port(name, Role.DATA) for name in "QKV"),
    *(Port(name, Role.FLOAT32, optional=True) for name in ("bias", "mask", "fill")),
    Port("kept", Role.ANY, optional=True),
)
_ATTRIBUTES = (
    *view_attributes(*"QKV"),
    *(Attribute(name, ir.AttributeType.FLOAT, 1.0) for name in ("alpha", "gain")),
    *map(Attribute.flag, ("mask_repeats", "zero_nan")),
)

FUSED_ATTENTION = Operator(
    name="FusedAttention",
    summary="Scaled dot-product attention that reads and writes its heads through strides.",
    inputs=_INPUTS,
    outputs=(Port("Y", Role.DATA),),
    attributes=(*_ATTRIBUTES, axes_attribute("Y")),
    shape_rule=_shapes,
    reference_rule=reference.attention,
    error_rule=reference.attention_error,
    lowering_rule=_lower,
    domain=INTERNAL_DOMAIN,
)

FUSED_ATTENTION_GRAD = Operator(
    name="FusedAttentionGrad",
    summary="The gradient of FusedAttention. It computes the weights anew, a block at a time.",
    inputs=(Port("dY", Role.DATA), *_INPUTS),
    outputs=(
        *(Port(name, Role.DATA, optional=True) for name in GRADIENTS),
        Port("dBias", Role.FLOAT32, optional=True),
    ),
    attributes=(
        *_ATTRIBUTES,
        *view_attributes("dY"),
        *map(axes_attribute, GRADIENTS),
        Attribute("stack", ir.AttributeType.INTS, least=0),
    ),
    shape_rule=_gradient_shapes,
    reference_rule=reference.attention_gradient,
    error_rule=reference.attention_gradient_error,
    lowering_rule=_lower_gradient,
    domain=INTERNAL_DOMAIN,
)

OPERATORS = (FUSED_ATTENTION, FUSED_ATTENTION_GRAD)
