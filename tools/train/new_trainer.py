"""Makes the trainer of a new run from its recipe."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from ortgrad.graphs.files.models import to_proto
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.build.model_import import read_loss
from ortgrad.graphs.training.head.meaning import describe_output
from ortgrad.graphs.training.norms.modes import FEWEST_EXAMPLES
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.rates import FittedScales, is_trained
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.trainer import Trainer, current_model
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.table import parameter_roles
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.source import Source
from ortgrad.tools.text import count
from ortgrad.tools.train.balance import balanced_weights
from ortgrad.tools.train.checkpoints import LOSS
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.model import built_in_batch
from ortgrad.tools.train.recipe import Recipe
from ortgrad.tools.train.scoring.readout import OutputRecord, kind_of_loss
from ortgrad.tools.train.task import Task

BATCH_SIZE = 32


def new_trainer(
    model: ir.Model,
    task: Task,
    source: Source,
    recipe: Recipe,
    given: Collection[str],
    placement: Placement,
    display: Display,
    group: Group,
) -> tuple[Trainer, Recipe]:
    """Returns a new trainer, and the recipe as fitted to the task and the size of the batch."""
    recipe = dataclasses.replace(recipe, loss=task.loss)
    is_own_regression = recipe.loss not in LOSSES and is_float(source.targets.dtype)
    kind = "values" if is_own_regression else kind_of_loss(recipe.loss)
    OutputRecord(task.output, kind, recipe.ignore_index).write(model.metadata_props)
    weights = _class_weights(model, recipe, task, source)
    make = functools.partial(_make, model, task, weights, given, placement, group)
    trainer = make(recipe)
    if (fixed := built_in_batch(trainer.inputs)) and group.size > 1:
        recipe = dataclasses.replace(recipe, batch_size=recipe.batch_size or fixed * group.size)
    fitted = _for_a_small_batch(trainer, recipe, given, display, group.size)
    if fitted.batch_norm != recipe.batch_norm:  # The loop sets the rate before each step.
        trainer = make(fitted)
    return trainer, fitted


def _make(
    model: ir.Model,
    task: Task,
    class_weights: Sequence[float] | None,
    given: Collection[str],
    placement: Placement,
    group: Group,
    recipe: Recipe,
) -> Trainer:
    fits_rates = recipe.optimizer == "adamw" and "lr" not in given
    trainer = Trainer(
        to_proto(model),
        loss=recipe.loss,
        optimizer=recipe.make_optimizer(),
        batch_norm=recipe.batch_norm,
        precision=recipe.precision,
        math=recipe.math,
        device=placement.device,
        threads=placement.threads,
        seed=recipe.seed,
        freeze=recipe.freeze,
        classes=task.classes,
        clip_norm=recipe.clip_norm,
        ignore_index=recipe.ignore_index,
        output=task.output,
        label_smoothing=recipe.label_smoothing,
        class_weights=class_weights,
        lr_scales=FittedScales(recipe.lr_scale) if fits_rates else dict(recipe.lr_scale),
        no_decay=recipe.no_decay,
        accumulate=recipe.accumulate,
        ema=recipe.ema,
        comm=group,
    )
    loss = read_loss(recipe.loss)[0]
    if isinstance(loss, bytes):
        takes = f"it takes {count(len(trainer.targets), 'target')}, but the data gives one"
        require(len(trainer.targets) == 1, f"{recipe.loss}: {takes}")
        trainer.attachments[LOSS] = loss
    return trainer


def _for_a_small_batch(
    trainer: Trainer, recipe: Recipe, given: Collection[str], display: Display, processes: int
) -> Recipe:
    """Keeps a batch of a few examples from spoiling a model that has learnt on larger ones."""
    fixed = built_in_batch(trainer.inputs)
    size = recipe.batch_size or fixed or BATCH_SIZE
    each = fixed or size // processes  # Batch norm sees only a process's own share.
    # The file itself may hold its weights as integers, or in Constant nodes.
    if each >= FEWEST_EXAMPLES or not is_trained(model := current_model(trainer)):
        return recipe
    has_norms = any("variance" in parameter_roles(node).values() for node in model.graph)
    if "batch_norm" not in given and (has_norms or trainer.restored_norms):
        what = "the batch" if processes == 1 else "each process's share of the batch"
        display.note(f"Batch norm stays frozen, because {what} is too small for statistics.")
        recipe = dataclasses.replace(recipe, batch_norm="frozen")
    if "lr" in given or size >= FEWEST_EXAMPLES:
        return recipe
    # The rate falls with the square root of the batch size, because the gradient gets noisier.
    share = min(math.sqrt(size * recipe.accumulate / BATCH_SIZE), 1)
    return dataclasses.replace(recipe, lr=recipe.lr * share)


def _class_weights(
    model: ir.Model, recipe: Recipe, task: Task, source: Source
) -> Sequence[float] | None:
    if not isinstance(recipe.class_weights, str):
        return recipe.class_weights
    width = task.classes.width if task.classes else describe_output(model, task.output).width
    kind = kind_of_loss(recipe.loss)
    exclusive = kind != "values" and (kind != "labels" or width == 1)
    require(exclusive and bool(width), "--class-weights balanced needs one class for each target")
    return balanced_weights(source, class_names(source), max(width or 1, 2), recipe.ignore_index)
