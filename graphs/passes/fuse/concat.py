"""Concat fusion: a thin convolution of joined channels becomes one convolution for each part.

Conv(Concat(a, b), W)         → Conv(a, W[:, :n]) + Conv(b, W[:, n:])
ConvWgrad(dy, Concat(a, b))   → Concat(ConvWgrad(dy, a), ConvWgrad(dy, b))
Split(ConvDgrad(dy, W))       → ConvDgrad(dy, W[:, :n]), ConvDgrad(dy, W[:, n:])
"""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.editing import discard, is_standard, operand, operands, optional
from ortgrad.graphs.ir.editor import Editor, EditorBuilder
from ortgrad.graphs.ir.provenance import Rounded, add_rounding
from ortgrad.graphs.passes.base import Pass
from ortgrad.graphs.passes.fuse import thin
from ortgrad.opset.core.errors import decline_if


class ConcatFusion(Pass):
    def matches(self, node: ir.Node) -> bool:
        if is_standard(node, "Concat"):
            users = node.outputs[0].uses()
            is_list = node.outputs[0].dtype == ir.DataType.INT64
            return not is_list and any(thin.is_convolution(use.node) for use in users)
        return is_standard(node, "Split") and thin.is_convolution(operand(node, 0).producer())

    def rewrite(self, node: ir.Node) -> None:
        if node.op_type == "Concat":
            self._read_parts(node)
        else:
            self._write_parts(node)

    def _read_parts(self, concat: ir.Node) -> None:
        editor, joined, parts = self.editor, concat.outputs[0], operands(concat)
        convs, spans = thin.readers(editor, joined), _spans(editor, concat, parts)
        decline_if(len(convs) != len(joined.uses()), "a Shape needs the whole tensor")
        _check_that_it_pays(spans, sum(conv.w_shape[0] for conv in convs if conv.is_forward))
        for conv in convs:
            op = self.editor.builder(conv.node, concat)
            if conv.is_forward:
                add_rounding(conv.node, Rounded.PARTIAL_SUMS, [span.start for span in spans[1:]])
                editor.replace(conv.node, _forward(op, conv, parts, spans))
            else:
                editor.replace(conv.node, *_weights(op, conv, parts))

    def _write_parts(self, split: ir.Node) -> None:
        editor = self.editor
        conv, spans = thin.writer(editor, operand(split, 0)), _spans(editor, split, split.outputs)
        _check_that_it_pays(spans, conv.w_shape[0])
        decline_if(spans[-1].stop != conv.w_shape[1], "the parts do not add up to the channels")
        op, dy = self.editor.builder(split, conv.node), operand(conv.node, 0)
        results: list[ir.Value] = []
        for span in spans:
            offsets = [0, len(span) - conv.w_shape[1], *[0] * len(conv.problem.axes)]
            x_shape = op("Add", operand(conv.node, 2), offsets)
            w = _filter_part(op, conv, span)
            results += op.ours(conv.operator, [dy, w, x_shape], conv.attributes)
        editor.replace(split, *results)
        for result in results:
            discard(result.producer())


def _forward(
    op: EditorBuilder, conv: thin.Thin, parts: list[ir.Value], spans: list[range]
) -> ir.Value:
    """Adds up the parts through the residual input, which unlike an Add refuses unequal sizes."""
    bias, total = optional(conv.node, 2), optional(conv.node, 3)
    for part, span in zip(parts, spans, strict=True):
        inputs = [part, _filter_part(op, conv, span), bias, total]
        bias, total = None, op.ours(conv.operator, inputs, conv.attributes)[0]
    assert total is not None
    return total


def _weights(op: EditorBuilder, conv: thin.Thin, parts: list[ir.Value]) -> list[ir.Value]:
    dy = operand(conv.node, 0)
    results = [op.ours(conv.operator, [dy, part], conv.attributes, 2) for part in parts]
    return [op("Concat", *(dw for dw, _ in results), axis=1), results[-1][1]]


def _spans(editor: Editor, node: ir.Node, parts: Sequence[ir.Value]) -> list[range]:
    """Returns the channels of each part."""
    axis, shapes = node.attributes.get_int("axis", 0), list(map(editor.shape, parts))
    sizes = [shape[1] for shape in shapes if shape and shape[2:] and axis in (1, 1 - len(shape))]
    counts = [size for size in sizes if isinstance(size, int) and size > 0]
    decline_if(len(counts) != len(parts), "its parts are not fixed numbers of channels")
    ends = itertools.accumulate(counts, initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _check_that_it_pays(spans: list[range], filters: int) -> None:
    """Each further part costs a pass over Y, and together they save one over X."""
    decline_if((len(spans) - 1) * filters >= spans[-1].stop, "the sums would cost more than a copy")


def _filter_part(op: EditorBuilder, conv: thin.Thin, span: range) -> ir.Value:
    return op("Slice", operand(conv.node, 1), [span.start], [span.stop], [1])
