"""A thin convolution of an upsampled tensor is a transposed convolution of the original.

The taps that meet copies of one element are added first. A 3x3 filter behind a doubling becomes
4x4 with a stride of 2, so each output takes 4 products where it took 9.
"""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, constant, operand
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.graphs.passes.fuse import thin
from ortgrad.opset.internal.conv import FUSED_CONV_DGRAD, FUSED_CONV_FPROP, FUSED_CONV_WGRAD
from ortgrad.opset.nearest import NEAREST_INTERP, NEAREST_INTERP_GRAD
from ortgrad.opset.nearest_index import source_indices
from ortgrad.opset.numerics import FLOAT32
from ortgrad.opset.operator import Attributes
from ortgrad.opset.table import attributes_of, operator_of

# With these, float32 finds each source exactly.
_FACTORS = (1, 2, 4, 8)
_SAMPLE_SIZE = 3


def convolve_before_upsampling(editor: Editor, node: ir.Node) -> None:
    if operator_of(node) is NEAREST_INTERP:
        _read_source(editor, node)
    elif operator_of(node) is NEAREST_INTERP_GRAD:
        _write_source(editor, node)


def _read_source(editor: Editor, resize: ir.Node) -> None:
    x, large = operand(resize, 0), resize.outputs[0]
    convs, factors = thin.readers(editor, large), _factors(editor, resize, x, large)
    if not factors or not convs or not all(map(_is_dense, convs)):
        return
    op = Emitter(editor, resize)
    large_shape = op("Mul", op("Shape", x), factors)
    for conv in convs:
        op = Emitter(editor, conv.node, resize)
        if conv.is_forward:
            editor.replace(conv.node, _forward(op, conv, x, factors, large_shape))
        else:
            editor.replace(conv.node, *_weights(op, conv, x, factors))
    for shape, _ in large.uses():
        editor.replace(shape, large_shape)


def _forward(
    op: Emitter, conv: thin.Thin, x: ir.Value, factors: list[int], large_shape: ir.Value
) -> ir.Value:
    filters, channels, *kernel = conv.w_shape
    growth = [sum(axis.pads) - k + 1 for axis, k in zip(conv.problem.axes, kernel, strict=True)]
    y = op.editor.shape(conv.node.outputs[0])
    y_shape = thin.size_list(op, large_shape, [0, filters - channels, *growth], y)
    inputs = [x, _merged_filter(op, conv, factors), y_shape, *conv.node.inputs[2:]]
    return op.ours(FUSED_CONV_DGRAD, inputs, _strided(conv, factors))[0]


def _weights(op: Emitter, conv: thin.Thin, x: ir.Value, factors: list[int]) -> list[ir.Value]:
    dy, attributes = operand(conv.node, 0), _strided(conv, factors)
    (merged,) = op.ours(FUSED_CONV_WGRAD, [x, dy], attributes)
    results = [_transposed(op, _sliding_sums(op, merged, factors, conv.w_shape[2:]))]
    if any(bias.uses() for bias in conv.node.outputs[1:]):
        results.append(op.reduce("sum", dy, [0, *range(2, len(factors))], 0))
    return results


def _write_source(editor: Editor, gradient: ir.Node) -> None:
    large = operand(gradient, 0)
    conv, dx = thin.writer(editor, large), gradient.outputs[0]
    if conv and _is_dense(conv) and (factors := _factors(editor, gradient, dx, large)):
        op = Emitter(editor, gradient, conv.node)
        inputs = [operand(conv.node, 0), _merged_filter(op, conv, factors)]
        (result,) = op.ours(FUSED_CONV_FPROP, inputs, _strided(conv, factors))
        editor.known[result] = editor.known[dx]
        editor.replace(gradient, result)


def _factors(editor: Editor, node: ir.Node, small: ir.Value, large: ir.Value) -> list[int]:
    """Empty unless the node just repeats each element along some spatial axes."""
    operator, before, after = operator_of(node), editor.shape(small), editor.shape(large)
    assert operator is not None
    given = operator.bind(attributes_of(node), node.inputs)
    if "scales" in given.inputs:
        scales = constant(given["scales"])
        ratios = [] if scales is None else scales.tolist()
    else:
        ratios = [
            b / a if isinstance(a, int) and isinstance(b, int) and a else float(a == b)
            for a, b in zip(before or (), after or (), strict=False)
        ]
    factors = [int(ratio) for ratio in ratios if ratio in _FACTORS]
    if factors != ratios or factors[:2] != [1, 1] or max(factors) == 1:
        return []
    return factors if all(_repeats(given.attributes, factor) for factor in factors) else []


def _repeats(attributes: Attributes, factor: int) -> bool:
    """Only with aligned corners does the answer depend on the size."""
    (sources,) = source_indices(attributes, [_SAMPLE_SIZE], [_SAMPLE_SIZE * factor], None)
    aligned = attributes["coordinate_transformation_mode"] == "align_corners"
    return not aligned and np.array_equal(sources, np.arange(len(sources)) // factor)


def _is_dense(conv: thin.Thin) -> bool:
    axes = zip(conv.problem.axes, conv.w_shape[2:], strict=True)
    return all(axis.stride == axis.dilation == 1 and max(axis.pads) < k for axis, k in axes)


def _merged_kernel(conv: thin.Thin, factors: list[int]) -> list[int]:
    return [k + factor - 1 for k, factor in zip(conv.w_shape[2:], factors[2:], strict=True)]


def _strided(conv: thin.Thin, factors: list[int]) -> Attributes:
    """The convolution that goes from Y to the small tensor. It meets the taps in reverse."""
    axes = list(zip(conv.problem.axes, conv.w_shape[2:], strict=True))
    return {
        "kernel_shape": _merged_kernel(conv, factors),
        "strides": factors[2:],
        "pads": [k - 1 - axis.pads[end] for end in (0, 1) for axis, k in axes],
        "mode": "cross_correlation" if conv.problem.flips_filter else "convolution",
        "math": conv.attributes.get("math", "fast"),
    }


def _merged_filter(op: Emitter, conv: thin.Thin, factors: list[int]) -> ir.Value:
    w = operand(conv.node, 1)
    if w.dtype != FLOAT32:
        w = op("Cast", w, to=int(FLOAT32)) if w in op.editor.on_host else op.step("Cast", w)
    padded = op("Pad", _transposed(op, w), [factor - 1 for factor in factors] * 2)
    return _sliding_sums(op, padded, factors, _merged_kernel(conv, factors))


def _transposed(op: Emitter, w: ir.Value) -> ir.Value:
    return op("Transpose", w, perm=[1, 0, *range(2, len(op.editor.shape(w) or ()))])


def _sliding_sums(op: Emitter, w: ir.Value, factors: list[int], sizes: Sequence[int]) -> ir.Value:
    """A constant filter stays with standard nodes, which ORT folds."""
    add = functools.partial(op if w in op.editor.on_host else op.step, "Add")
    for axis, size in enumerate(sizes, 2):
        shifts = range(factors[axis])
        if shifts[1:]:
            w = functools.reduce(add, [op("Slice", w, [i], [i + size], [axis]) for i in shifts])
    return w
