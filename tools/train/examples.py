"""Fits the data's examples to a trainer, and checks them all before the first step."""

from collections.abc import Sequence

import numpy as np

from ortgrad.graphs.training.run.feeds import checked_feeds
from ortgrad.graphs.training.trainer import Trainer
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.tools.data.augment import Augmentation
from ortgrad.tools.data.examples import Examples, make_examples
from ortgrad.tools.data.labels import map_size
from ortgrad.tools.data.pictures import PictureFormat, Size
from ortgrad.tools.data.source import Source
from ortgrad.tools.train.model import built_in_batch
from ortgrad.tools.train.recipe import Recipe

_CHECKED_AT_ONCE = 32
_WHITE = 255


def checked_examples(
    source: Source,
    names: Sequence[str] | None,
    form: PictureFormat | None,
    trainer: Trainer,
    recipe: Recipe,
) -> Examples:
    """Turns a source into examples, and checks their inputs and targets against the trainer."""
    require(form is not None or not recipe.augment, "--augment is for a model that takes pictures")
    as_numbers = source.masks is not None and recipe.loss in ("mse", "l1")
    advice = f"for --loss {recipe.loss}, give the targets as an .npz file"
    require(not as_numbers, f"{source.path}: a folder's masks are read as classes; {advice}")
    size = _output_size(form, trainer)
    examples = make_examples(source, names, form, trainer.targets[0], recipe.ignore_index, size)
    if form is None:
        source.require_exact(trainer.inputs)
    with blame(str(source.path)):
        sample = np.zeros(built_in_batch(trainer.inputs) or 1, int)
        augmentation = Augmentation(recipe.augment, recipe.seed, 0)
        checked_feeds(examples.batch(sample, trainer.inputs, augmentation)[0], trainer.inputs)
        _check_targets(examples, trainer)
    return examples


def _output_size(form: PictureFormat | None, trainer: Trainer) -> Size | None:
    """Returns the size of the output if that is a map. A file's own shapes may not tell it."""
    if form is None or len(trainer.targets[0].shape or ()) not in (3, 4):
        return None
    (info,) = trainer.inputs
    blank = np.zeros((built_in_batch([info]) or 1, *form.size, form.channels), np.float32)
    return map_size(trainer.predict(form.batch(blank).astype(info.dtype)).shape)


def _check_targets(examples: Examples, trainer: Trainer) -> None:
    targets, size = examples.targets, built_in_batch(trainer.inputs) or _CHECKED_AT_ONCE
    try:
        for start in range(0, len(targets), size):
            trainer.check_target(targets.read(np.arange(start, start + size) % len(targets)))
    except InputError as error:
        (least, most), advice = targets.span(), ""
        if most == _WHITE and targets.ndim > 2:
            advice = "; if 255 marks void pixels give --ignore-index 255, and else make it 1"
        elif "out of range" in str(error) and least >= 0:
            advice = f"; --classes {int(most) + 1} would fit"
        raise InputError(f"{error}{advice}") from error
