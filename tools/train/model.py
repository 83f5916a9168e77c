"""Inspects a model's inputs and adapts the model to the data, before the trainer is built."""

import dataclasses
import json
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ortgrad.graphs.ir.annotation import infer_shapes
from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.shapes import Dim, declarable, shape_of
from ortgrad.tools.train.pictures import PictureFormat, Size
from ortgrad.tools.train.recipe import Recipe

CLASSES_KEY = "ortgrad.classes"
PICTURES_KEY = "ortgrad.pictures"

_COLOURS = (1, 3, 4)


@dataclasses.dataclass(frozen=True)
class PictureInput:
    name: str
    channels: int
    channels_last: bool
    size: tuple[Dim, ...]

    def format(self, recipe: Recipe, own_size: Callable[[], Size]) -> PictureFormat:
        """Returns the format in which pictures are fed to this input.

        Each side has the size that the user asked for, or else the model's, or else the data's.
        """
        sides = recipe.image_size or self.size
        own = sides if all(isinstance(side, int) for side in sides) else own_size()
        height, width = (a if isinstance(a, int) else b for a, b in zip(sides, own, strict=True))
        assert isinstance(height, int) and isinstance(width, int)
        return PictureFormat(self.channels, (height, width), self.channels_last, recipe.normalize)


def picture_input(inputs: Sequence[TensorInfo]) -> PictureInput | None:
    """Returns the model's only input if it takes pictures, and otherwise None."""
    shape = inputs[0].shape or () if len(inputs) == 1 else ()
    if len(shape) != 4 or not is_float(inputs[0].dtype):
        return None
    last = shape[1] not in _COLOURS and (shape[3] in _COLOURS or not isinstance(shape[1], int))
    channels, size = (shape[3], shape[1:3]) if last else (shape[1], shape[2:])
    return PictureInput(inputs[0].name, channels, last, size) if isinstance(channels, int) else None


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


def record(model: ir.Model, names: Sequence[str] | None, form: PictureFormat | None) -> None:
    """Stores the class names and the preprocessing in the model, for those who will use it.

    Whatever an earlier training stored there is removed.
    """
    for key, value in ((CLASSES_KEY, names), (PICTURES_KEY, form and form.to_json())):
        model.metadata_props.pop(key, None)
        if value is not None:
            model.metadata_props[key] = json.dumps(value)
