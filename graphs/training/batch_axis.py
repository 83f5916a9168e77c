"""Lets a model that was exported for one batch size, usually 1, train on any."""

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.ir.folding import fold_value
from ortgrad.opset.builder import Builder, Names
from ortgrad.opset.errors import InputError
from ortgrad.opset.numerics import Array
from ortgrad.opset.shapes import Shape, declarable, shape_of
from ortgrad.opset.table import attributes_of

BATCH = "batch"
_GROWTH = 101  # A prime, so that a size is unlikely to grow as much by chance.


def constant_sizes(node: ir.Node) -> tuple[int, Array | None]:
    """The input that lists the sizes of all the node's output axes, and those if they are fixed."""
    index = {"Reshape": 1, "NearestInterp": 2, "Resize": 3}.get(node.op_type, len(node.inputs))
    port = (
        node.inputs[index] if index < len(node.inputs) and "axes" not in node.attributes else None
    )
    return index, None if port is None else fold_value(port)


def fixed_batch(model: ir.Model) -> int | None:
    """The size that every input has on its first axis, if that is one number."""
    shapes = [shape_of(value) for value in _data_inputs(model)]
    sizes = {shape[0] if shape and len(shape) > 1 else None for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size > 0 else None


def free_batch(model: ir.Model) -> bool:
    """Make the first axis dynamic. If that would be wrong, return False, with the model used up.

    It is right if a larger batch grows the first axis of every activation, and nothing else.
    """
    size = fixed_batch(model)
    assert size is not None
    infer_shapes(model)
    before = {value: shape_of(value) for value in _activations(model)}
    declared = [shape_of(value) for value in model.graph.outputs]
    names = Names(model)
    for node in list(model.graph):
        shape = before.get(node.inputs[0] or ir.Value()) if node.inputs else None
        if shape and _mixes_examples(node, len(shape)):
            return False
        if shape and shape[0] == size:  # Not where other axes have been merged into the batch.
            _free_constant_shape(node, size, Builder(node, names))
    try:
        small, large = (_shapes_at(model, batch) for batch in (size, size * _GROWTH))
    except InputError:
        return False
    if not all(_grows(small[value], large[value]) for value in small):
        return False
    _shapes_at(model, BATCH)
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        if shape is not None:
            value.shape = ir.Shape(
                declarable([BATCH, *shape[1:]] if shape and value in before else shape)
            )
    return True


def _data_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def _activations(model: ir.Model) -> list[ir.Value]:
    found = dict.fromkeys(_data_inputs(model))
    for node in model.graph:
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        if node.op_type not in ("Shape", "Size") and any(value in found for value in inputs):
            found.update(
                dict.fromkeys(node.outputs[:1] if "Norm" in node.op_type else node.outputs)
            )
    return list(found)


def _mixes_examples(node: ir.Node, rank: int) -> bool:
    """Such as a Softmax or a Concat along the first axis, which the shapes do not give away."""
    return node.op_type == "Size" or attributes_of(node).get("axis") in (0, -rank)


def _free_constant_shape(node: ir.Node, size: int, op: Builder) -> None:
    """Exporters write a fixed batch into the constant sizes of a Reshape or a resize."""
    index, sizes = constant_sizes(node)
    if sizes is None or sizes[:1].tolist() != [size]:
        return
    if node.op_type != "Reshape":
        _resize_by_scales(node, index, sizes, op)
    elif sizes.all() or not node.attributes.get_int("allowzero"):
        node.attributes.pop("allowzero", None)
        node.replace_input_with(index, op.value(np.concatenate([[0], sizes[1:]])))


def _resize_by_scales(node: ir.Node, index: int, sizes: Array, op: Builder) -> None:
    """Only where the scales that the sizes imply give those sizes back."""
    shape = shape_of(node.inputs[0] or ir.Value()) or ()
    if len(shape) != len(sizes) or not all(isinstance(size, int) and size for size in shape):
        return
    old = np.array(shape, np.float32)
    scales = sizes.astype(np.float32) / old
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    if stretches and np.array_equal(np.trunc(scales * old), sizes):
        node.replace_input_with(index - 1, op.value(scales))
        node.resize_inputs(index)


def _shapes_at(model: ir.Model, batch: int | str) -> dict[ir.Value, Shape | None]:
    for value in _data_inputs(model):
        value.shape = ir.Shape(declarable([batch, *(shape_of(value) or ())[1:]]))
    for node in model.graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    infer_shapes(model)
    return {value: shape_of(value) for value in _activations(model)}


def _grows(small: Shape | None, large: Shape | None) -> bool:
    if small is None or large is None:
        return small is None and large is None
    known = [[size if isinstance(size, int) else None for size in each] for each in (small, large)]
    if not small or not large or known[0][1:] != known[1][1:]:
        return False
    return known[1][0] == (known[0][0] and known[0][0] * _GROWTH)
