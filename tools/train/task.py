"""Chooses the output, the loss and the head from the model and the data, unless flags say."""

import dataclasses
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ortgrad.graphs.files.models import read_model
from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.quantization.view import without_rounding
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.head.api import classifier_output, is_backbone, set_head
from ortgrad.graphs.training.head.class_names import Classes, rename_classes
from ortgrad.graphs.training.head.meaning import (
    OutputMeaning,
    choose_output,
    describe_output,
    float_outputs,
)
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.shapes import shape_of
from ortgrad.tools.data.labels import sums_to_one
from ortgrad.tools.data.source import Source
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.recipe import Recipe

_WHITE = 255
_BINARY = "binary_cross_entropy"
_TAKE_LABELS = ("cross_entropy", "dice", "dice_cross_entropy")


@dataclasses.dataclass(frozen=True)
class Task:
    """Holds the trainer's options of the same names."""

    loss: str
    output: str | None
    classes: Classes | None


def choose_task(
    model: ir.Model,
    source: Source,
    names: list[str] | None,
    recipe: Recipe,
    given: Collection[str],
    display: Display,
) -> Task:
    """Also gives the model's metadata the data's class names, and may add a head to the model."""
    choose = classifier_output if recipe.loss in (*_TAKE_LABELS, _BINARY) else choose_output
    plain = without_rounding(model)
    name = choose(plain, recipe.loss_on).name
    meaning, backbone = describe_output(plain, name), is_backbone(plain, name)
    loss = recipe.loss
    if "loss" not in given and not backbone and _is_binary(model, meaning, source, names, recipe):
        loss = _BINARY
        display.note(f"Using {loss}, because each unit of {meaning.name!r} answers yes or no.")

    width, chosen = recipe.classes, dataclasses.replace(recipe, loss=loss)
    if names is not None and loss in _TAKE_LABELS:
        require(len(names) > 1, f"{source.path}: it has only one class")
        fitting = (None, len(names), *[1] * (len(names) == 2 and loss != "cross_entropy"))
        has = f"{source.path} has {len(names)} classes"
        require(width in fitting, f"--classes is {width}, but {has}")
    elif width == 2 and meaning.width == 1 and loss != recipe.loss:
        width = 1
    if width is None and (width := _needed_width(meaning, backbone, chosen, source, names)):
        change = "Adding a head to the model" if backbone else "Replacing the model's last layer"
        needs = f"has {len(names)} classes" if names else f"needs {width} outputs"
        display.note(f"{change}, because {source.path} {needs}.")

    output: str | None = meaning.name
    if width is None:
        if names is not None:
            rename_classes(model.metadata_props, Classes(meaning.width or len(names), names))
    elif backbone and _labels_positions(source):
        output = set_head(model, output, Classes(width), recipe.seed, dense=True)[0].name
    elif backbone:
        output = recipe.loss_on  # The trainer knows which features suit a new head best.
    if recipe.loss_on is None and output == meaning.name and len(float_outputs(model)) > 1:
        display.note(f"The loss receives output {output!r}; --loss-on chooses another.")
    return Task(loss, output, None if width is None else Classes(width, names))


def _is_binary(
    model: ir.Model, meaning: OutputMeaning, source: Source, names: list[str] | None, recipe: Recipe
) -> bool:
    """Whether the model has one unit for two classes, or a sigmoid for each of several targets."""
    targets = source.targets
    has_sigmoid = meaning.activation is not None and not meaning.activation.is_exclusive
    if meaning.width == 1 and recipe.classes in (None, 1, 2):
        if names is not None:  # The binary loss cannot leave out the void pixels of a mask.
            return len(names) == 2 and (source.masks is None or targets.span()[0] >= 0)
        least, most = targets.span()
        return least >= 0 and most <= 1 and (has_sigmoid or _holds_whole_numbers(source))
    if recipe.classes == 1:
        return names is None or len(names) == 2
    rank = len(choose_output(model, meaning.name).shape or ())
    width = recipe.classes or meaning.width
    sizes = targets.shape[meaning.axis : meaning.axis + 1]
    return has_sigmoid and targets.ndim == rank and sizes == (width,)


def _needed_width(
    meaning: OutputMeaning, backbone: bool, recipe: Recipe, source: Source, names: list[str] | None
) -> int | None:
    """Returns the width of the head that the data needs, or None if the model's output serves.

    Class numbers without names are taken for the model's own, unless it has no head.
    """
    targets, loss = source.targets, recipe.loss
    has_labels = targets.dtype.kind == "U" or source.masks is not None
    width = None
    scores_classes = loss == _BINARY or (not backbone and _takes_any_width(loss, meaning))
    if names is not None and (loss in _TAKE_LABELS or (scores_classes and has_labels)):
        has_one_unit = meaning.width == 1 and loss != "cross_entropy"
        wants_one_unit = loss == _BINARY and (source.masks is None or meaning.width != 2)
        width = 1 if len(names) == 2 and (has_one_unit or wants_one_unit) else len(names)
    elif loss in _TAKE_LABELS and (backbone or meaning.width == 1):
        if _holds_rows_of_probabilities(source):
            width = targets.shape[1]
        elif _holds_whole_numbers(source):
            width = _count_classes(source, recipe.ignore_index)
        if not backbone and width == 2 and loss != "cross_entropy":
            width = None
    elif backbone and loss in (_BINARY, "mse", "l1") and targets.ndim <= 2:
        width = targets.shape[1] if targets.ndim == 2 else 1
    return None if width == meaning.width else width


def _takes_any_width(loss: str, meaning: OutputMeaning) -> bool:
    """Whether a loss is a file that does not declare the present width of the model's output."""
    if loss in LOSSES:
        return False
    shapes = (shape_of(value) or () for value in fed_inputs(read_model(loss).graph))
    return all(shape[meaning.axis : meaning.axis + 1] != (meaning.width,) for shape in shapes)


def _count_classes(source: Source, ignored: int) -> int | None:
    """Returns the number of classes that unnamed labels call for, if there are several."""
    chunks = source.targets.chunks()
    most = max(int(each[each != np.int64(ignored)].max(initial=0)) for each in chunks)
    advice = "if it marks void pixels give --ignore-index 255, and else make it 1"
    require(most != _WHITE or source.targets.ndim < 3, f"{source.path} has label 255; {advice}")
    return most + 1 if most else None


def _labels_positions(source: Source) -> bool:
    """Whether the data has a label for each pixel or token."""
    targets = source.targets
    if all(size == 1 for size in targets.shape[1:]) or not _holds_whole_numbers(source):
        return False
    is_as_long = any(rows.shape[1:2] == targets.shape[1:2] for rows in source.inputs.values())
    return targets.ndim > 2 or (is_as_long and not _holds_rows_of_probabilities(source))


def _holds_whole_numbers(source: Source) -> bool:
    chunks = source.targets.chunks()
    return source.targets.dtype.kind != "f" or all((each == np.rint(each)).all() for each in chunks)


def _holds_rows_of_probabilities(source: Source) -> bool:
    targets = source.targets
    if targets.ndim != 2 or targets.shape[1] == 1 or targets.dtype.kind == "U":
        return False
    return all(sums_to_one(each, 1) for each in targets.chunks())
