"""A thin convolution of joined channels is a sum of convolutions, one for each part."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.passes.editor import Editor, is_standard, operand, operands, optional
from ortgrad.graphs.passes.emitter import Emitter
from ortgrad.graphs.passes.fuse import thin


def convolve_parts(editor: Editor, node: ir.Node) -> None:
    if is_standard(node, "Concat"):
        _read_parts(editor, node)
    elif is_standard(node, "Split"):
        _write_parts(editor, node)


def _read_parts(editor: Editor, concat: ir.Node) -> None:
    joined, parts = concat.outputs[0], operands(concat)
    convs, spans = thin.readers(editor, joined), _spans(editor, concat, parts)
    filters = sum(conv.w_shape[0] for conv in convs if conv.is_forward)
    if len(convs) != len(joined.uses()) or not _pays(spans, filters):
        return
    for conv in convs:
        op = Emitter(editor, conv.node, concat)
        results = _forward(op, conv, parts, spans) if conv.is_forward else _weights(op, conv, parts)
        editor.known[results[0]] = editor.known[conv.node.outputs[0]]
        editor.replace(conv.node, *results)


def _forward(
    op: Emitter, conv: thin.Thin, parts: list[ir.Value], spans: list[range]
) -> list[ir.Value]:
    """Each sum is the next one's Z, which unlike an Add refuses parts whose sizes differ."""
    bias, total = optional(conv.node, 2), optional(conv.node, 3)
    for part, span in zip(parts, spans, strict=True):
        inputs = [part, _filter_part(op, conv, span), bias, total]
        bias, total = None, op.ours(conv.operator, inputs, conv.attributes)[0]
    assert total is not None
    return [total]


def _weights(op: Emitter, conv: thin.Thin, parts: list[ir.Value]) -> list[ir.Value]:
    dy = operand(conv.node, 0)
    results = [op.ours(conv.operator, [dy, part], conv.attributes, 2) for part in parts]
    return [op("Concat", *(dw for dw, _ in results), axis=1), results[-1][1]]


def _write_parts(editor: Editor, split: ir.Node) -> None:
    conv, spans = thin.writer(editor, operand(split, 0)), _spans(editor, split, split.outputs)
    if conv is None or not _pays(spans, conv.w_shape[0]) or spans[-1].stop != conv.w_shape[1]:
        return
    op, dy = Emitter(editor, split, conv.node), operand(conv.node, 0)
    results: list[ir.Value] = []
    for part, span in zip(split.outputs, spans, strict=True):
        offsets = [0, len(span) - conv.w_shape[1], *[0] * len(conv.problem.axes)]
        x_shape = thin.size_list(op, operand(conv.node, 2), offsets, editor.shape(part))
        results += op.ours(
            conv.operator, [dy, _filter_part(op, conv, span), x_shape], conv.attributes
        )
    editor.replace(split, *results)
    for result in results:
        editor.discard(result.producer())


def _spans(editor: Editor, node: ir.Node, parts: Sequence[ir.Value]) -> list[range]:
    """The channels of each part. Empty if they are not fixed, or if another axis is joined."""
    axis, shapes = node.attributes.get_int("axis", 0), list(map(editor.shape, parts))
    sizes = [shape[1] for shape in shapes if shape and shape[2:] and axis in (1, 1 - len(shape))]
    counts = [size for size in sizes if isinstance(size, int) and size > 0]
    ends = itertools.accumulate(counts, initial=0) if len(counts) == len(parts) else ()
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _pays(spans: list[range], filters: int) -> bool:
    """Each further part costs a pass over Y, and together they save one over X."""
    return bool(spans) and (len(spans) - 1) * filters < spans[-1].stop


def _filter_part(op: Emitter, conv: thin.Thin, span: range) -> ir.Value:
    return op("Slice", operand(conv.node, 1), [span.start], [span.stop], [1])
