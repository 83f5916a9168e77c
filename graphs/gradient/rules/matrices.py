"""Matrix products."""

from typing import Any, cast

import onnx_ir as ir

from ortgrad.graphs.gradient.emitter import Emitter
from ortgrad.graphs.gradient.rule import Forward, Gradients, Rule
from ortgrad.opset.errors import require
from ortgrad.opset.shapes import broadcast


def _gemm(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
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


def _transposed(op: Emitter, matrices: ir.Value, rank: int) -> ir.Value:
    return op("Transpose", matrices, perm=[*range(rank - 2), rank - 1, rank - 2])


def _matmul(op: Emitter, node: Forward, dy: ir.Value) -> Gradients:
    a, b = node.x, node.input(1)
    a_sizes, b_sizes = cast(Any, op.sizes(a)), cast(Any, op.sizes(b))
    if len(b_sizes) == 1:
        spread = op("Unsqueeze", dy, [-1])
        db = op.sum(spread * a, range(len(a_sizes) - 1), keepdims=0)
        return [spread * b, db]
    if len(a_sizes) == 1:
        spread, rank = op("Unsqueeze", dy, [-2]), len(b_sizes)
        da = op.sum(spread * b, [*range(rank - 2), rank - 1], keepdims=0)
        return [da, spread * op("Unsqueeze", a, [1])]
    if len(a_sizes) == len(b_sizes) == 2:
        return _gemm(op, node, dy)
    da = op("MatMul", dy, _transposed(op, b, len(b_sizes)))
    if len(b_sizes) == 2:  # One product over all rows, instead of one for each batch and a sum.
        return [da, op("Gemm", op("Flatten", a, axis=-1), op("Flatten", dy, axis=-1), transA=1)]
    db = op("MatMul", _transposed(op, a, len(a_sizes)), dy)
    batch = broadcast([a_sizes[:-2], b_sizes[:-2]])
    require(batch is not None, "its leading axes do not broadcast")
    assert batch is not None
    return [
        op.unbroadcast(da, batch + a_sizes[-2:], a, a_sizes),
        op.unbroadcast(db, batch + b_sizes[-2:], b, b_sizes),
    ]


RULES: dict[str, Rule] = {"Gemm": _gemm, "MatMul": _matmul}
