"""Inspects a model's inputs and adapts the model to the data, before the trainer is built."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.shapes import Dim, declarable, shape_of
from ortgrad.tools.data.pictures import PictureFormat


def built_in_batch(inputs: Sequence[TensorInfo]) -> int | None:
    """Returns the batch size that the inputs fix, or None if it is dynamic."""
    sizes = (info.shape[0] for info in inputs if info.shape)
    return next((size for size in sizes if isinstance(size, int)), None)


def set_picture_size(model: ir.Model, value: ir.Value, form: PictureFormat) -> None:
    """Gives the input the size of the pictures, and updates the shapes that follow from it.

    A size that the file fixes is replaced. A dynamic size stays dynamic.
    """
    declared = shape_of(value) or ()
    sizes = dict(zip((1, 2) if form.channels_last else (2, 3), form.size, strict=True))
    shape = [
        sizes.get(axis, dim) if isinstance(dim, int) else dim for axis, dim in enumerate(declared)
    ]
    if tuple(shape) == declared:
        return
    value.shape, before = (
        ir.Shape(declarable(shape)),
        [shape_of(output) for output in model.graph.outputs],
    )
    for node in model.graph.all_nodes():
        for output in node.outputs:
            output.shape = None
    infer_shapes(model)
    for output, old in zip(model.graph.outputs, before, strict=True):
        if old is not None:
            new = shape_of(output) or (None,) * len(old)
            output.shape = ir.Shape(declarable(map(_resized_dim, range(len(old)), old, new)))


def _resized_dim(axis: int, old: Dim, new: Dim) -> Dim:
    """Returns an output's size on one axis, after the input's size has changed.

    Where shape inference cannot tell, the batch and class axes are assumed to keep their sizes.
    """
    if isinstance(old, int) and isinstance(new, int):
        return new
    return None if isinstance(old, int) and axis > 1 else old
