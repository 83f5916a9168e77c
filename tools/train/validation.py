"""Makes the scorer that validates a trainer's model, in the terms of its loss."""

import math
from collections.abc import Sequence
from typing import Literal

from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.trainer import Trainer, output_meaning
from ortgrad.opset.core.numerics import is_float
from ortgrad.tools.train.checkpoints import LOSS
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.recipe import Schedule
from ortgrad.tools.train.scoring.readout import Readout, kind_of_loss
from ortgrad.tools.train.scoring.scorer import Arrays, OnnxLoss, Scorer


def trainer_scorer(
    trainer: Trainer,
    schedule: Schedule,
    names: Sequence[str] | None,
    placement: Placement,
    display: Display,
    group: Group,
) -> Scorer:
    """A loss from a file is scored by its own value, and as a classifier if it takes labels."""
    recipe, meaning, (target,) = schedule.recipe, output_meaning(trainer), trainer.targets
    outputs = {info.name: info for info in trainer.outputs}
    kind = kind_of_loss(recipe.loss) or ("labels" if is_float(target.dtype) else "classes")
    error: Literal["mse", "l1"] = "l1" if recipe.loss == "l1" else "mse"
    readout: Readout | None = Readout(meaning, kind, names, recipe.ignore_index, error)
    loss = None
    if LOSS in trainer.attachments:
        loss = OnnxLoss(trainer.attachments[LOSS], meaning.name, placement.threads)
        lacks_class_axis = len(target.shape or ()) == len(outputs[meaning.name].shape or ()) - 1
        readout = readout if kind == "classes" and lacks_class_axis else None

    def run(feeds: Arrays) -> Arrays:
        return dict(zip(outputs, trainer.evaluate(feeds), strict=True))

    size = math.ceil(schedule.batch_size / group.size)
    return Scorer(run, trainer.inputs, placement.gpu, readout, size, display, loss, group)
