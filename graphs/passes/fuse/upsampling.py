"""Upsampling fusion: Conv(Nearest(x), W) → ConvTranspose(x, W'), and likewise both its gradients.

W' adds up the taps of W that meet copies of one element. A 3x3 filter behind a doubling becomes
4x4 with a stride of 2, so each output takes 4 products where it took 9.
"""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.editing import constant, operand
from ortgrad.graphs.ir.editor import Editor, EditorBuilder
from ortgrad.graphs.ir.provenance import Rounded, add_rounding
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fuse import thin
from ortgrad.opset.conv.fused import FUSED_CONV_DGRAD, FUSED_CONV_FPROP, FUSED_CONV_WGRAD
from ortgrad.opset.core.errors import decline_if
from ortgrad.opset.core.numerics import FLOAT32
from ortgrad.opset.core.operator import Attributes
from ortgrad.opset.core.shapes import element_count
from ortgrad.opset.core.sizes import exact_quotient
from ortgrad.opset.core.table import attributes_of, operator_of
from ortgrad.opset.pointwise.operators import add_reduce
from ortgrad.opset.resize.nearest import NEAREST_INTERP, NEAREST_INTERP_GRAD
from ortgrad.opset.resize.nearest_index import source_indices

# With these, float32 finds each source exactly.
_FACTORS = (1, 2, 4, 8)
_SAMPLE_SIZE = 3


class UpsamplingFusion(Pass):
    def matches(self, node: ir.Node) -> bool:
        operator = operator_of(node)
        if operator is NEAREST_INTERP:
            return any(map(thin.is_convolution, node.outputs[0].consumers()))
        return operator is NEAREST_INTERP_GRAD and thin.is_convolution(operand(node, 0).producer())

    def rewrite(self, node: ir.Node) -> None:
        if operator_of(node) is NEAREST_INTERP:
            self._read_source(node)
        else:
            self._write_source(node)

    def _read_source(self, resize: ir.Node) -> None:
        editor, x, large = self.editor, operand(resize, 0), resize.outputs[0]
        convs, factors = thin.readers(editor, large), _factors(editor, resize, x, large)
        _check_density(convs)
        op = self.editor.builder(resize)
        large_shape = op("Mul", op("Shape", x), factors)
        for conv in convs:
            op = self.editor.builder(conv.node, resize)
            if conv.is_forward:
                add_rounding(conv.node, Rounded.FILTER)
                editor.replace(conv.node, _forward(op, conv, x, factors, large_shape))
            else:
                editor.replace(conv.node, *_weights(op, conv, x, factors))
        for shape, _ in large.uses():
            editor.replace(shape, large_shape)

    def _write_source(self, gradient: ir.Node) -> None:
        editor, large, dx = self.editor, operand(gradient, 0), gradient.outputs[0]
        conv, factors = thin.writer(editor, large), _factors(editor, gradient, dx, large)
        _check_density([conv])
        add_rounding(conv.node, Rounded.FILTER)
        op = self.editor.builder(gradient, conv.node)
        inputs = [operand(conv.node, 0), _merged_filter(op, conv, factors)]
        editor.replace(gradient, *op.ours(FUSED_CONV_FPROP, inputs, _strided(conv, factors)))


def _forward(
    op: EditorBuilder, conv: thin.Thin, x: ir.Value, factors: list[int], large_shape: ir.Value
) -> ir.Value:
    filters, channels, *kernel = conv.w_shape
    growth = [sum(axis.pads) - k + 1 for axis, k in zip(conv.problem.axes, kernel, strict=True)]
    y_shape = op("Add", large_shape, [0, filters - channels, *growth])
    inputs = [x, _merged_filter(op, conv, factors), y_shape, *conv.node.inputs[2:]]
    return op.ours(FUSED_CONV_DGRAD, inputs, _strided(conv, factors))[0]


def _weights(op: EditorBuilder, conv: thin.Thin, x: ir.Value, factors: list[int]) -> list[ir.Value]:
    dy, attributes = operand(conv.node, 0), _strided(conv, factors)
    (merged,) = op.ours(FUSED_CONV_WGRAD, [x, dy], attributes)
    results = [_transposed(op, _sliding_sums(op, merged, factors, conv.w_shape[2:]))]
    if any(bias.uses() for bias in conv.node.outputs[1:]):
        results.append(add_reduce(op, "sum", dy, [0, *range(2, len(factors))], 0))
    return results


def _factors(editor: Editor, node: ir.Node, small: ir.Value, large: ir.Value) -> list[int]:
    """Returns how often the node repeats each element along each axis, or declines."""
    operator, before, after = operator_of(node), editor.shape(small), editor.shape(large)
    assert operator is not None
    given = operator.bind(attributes_of(node), node.inputs)
    if "scales" in given.inputs:
        scales = constant(given["scales"])
        ratios = [] if scales is None else scales.tolist()
    else:
        pairs = zip(before or (), after or (), strict=False)
        ratios = [
            exact_quotient(element_count([b]) or 0, element_count([a]) or 0) for a, b in pairs
        ]
    factors = [int(ratio) for ratio in ratios if ratio in _FACTORS]
    decline_if(not ratios or factors != ratios, f"its scales are not constants among {_FACTORS}")
    decline_if(factors[:2] != [1, 1] or max(factors) == 1, "it does not enlarge the image alone")
    repeats = all(_repeats(given.attributes, factor) for factor in factors)
    decline_if(not repeats, "it does not repeat each element equally often")
    return factors


def _repeats(attributes: Attributes, factor: int) -> bool:
    """Tries one size, which tells for all unless the corners are aligned."""
    (sources,) = source_indices(attributes, [_SAMPLE_SIZE], [_SAMPLE_SIZE * factor], None)
    aligned = attributes["coordinate_transformation_mode"] == "align_corners"
    return not aligned and np.array_equal(sources, np.arange(len(sources)) // factor)


def _check_density(convs: list[thin.Thin]) -> None:
    for conv in convs:
        axes = zip(conv.problem.axes, conv.w_shape[2:], strict=True)
        dense = all(axis.stride == axis.dilation == 1 and max(axis.pads) < k for axis, k in axes)
        decline_if(not dense, f"{conv.node.name!r} is strided, dilated or padded past its filter")


def _merged_kernel(conv: thin.Thin, factors: list[int]) -> list[int]:
    return [k + factor - 1 for k, factor in zip(conv.w_shape[2:], factors[2:], strict=True)]


def _strided(conv: thin.Thin, factors: list[int]) -> Attributes:
    """Describes the convolution from Y to the small tensor, which meets the taps in reverse."""
    axes = list(zip(conv.problem.axes, conv.w_shape[2:], strict=True))
    return {
        "kernel_shape": _merged_kernel(conv, factors),
        "strides": factors[2:],
        "pads": [k - 1 - axis.pads[end] for end in (0, 1) for axis, k in axes],
        "mode": "cross_correlation" if conv.problem.flips_filter else "convolution",
        "math": conv.attributes.get("math", "fast"),
    }


def _merged_filter(op: EditorBuilder, conv: thin.Thin, factors: list[int]) -> ir.Value:
    w = operand(conv.node, 1)
    if w.dtype != FLOAT32:
        w = op("Cast", w, to=int(FLOAT32)) if w in op.editor.on_host else op.step("Cast", w)
    padded = op("Pad", _transposed(op, w), [factor - 1 for factor in factors] * 2)
    return _sliding_sums(op, padded, factors, _merged_kernel(conv, factors))


def _transposed(op: EditorBuilder, w: ir.Value) -> ir.Value:
    return op("Transpose", w, perm=[1, 0, *range(2, len(op.editor.shape(w) or ()))])


def _sliding_sums(
    op: EditorBuilder, w: ir.Value, factors: list[int], sizes: Sequence[int]
) -> ir.Value:
    """Adds up neighbouring taps. A constant filter gets standard nodes, which ORT folds."""
    add = functools.partial(op if w in op.editor.on_host else op.step, "Add")
    for axis, size in enumerate(sizes, 2):
        shifts = range(factors[axis])
        if shifts[1:]:
            w = functools.reduce(add, [op("Slice", w, [i], [i + size], [axis]) for i in shifts])
    return w
