"""Sets up a new or resumed training run. Bad input is refused here, before the first step."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import read_bytes, to_proto
from ortgrad.graphs.training.build.custom_loss import describe_tensor
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.build.model_import import read_loss
from ortgrad.graphs.training.head.meaning import choose_output, describe_output
from ortgrad.graphs.training.norms.modes import FEWEST_EXAMPLES
from ortgrad.graphs.training.rates import is_trained
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.trainer import Trainer
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import is_float
from ortgrad.opset.core.shapes import shape_of
from ortgrad.opset.core.table import parameter_roles
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.reader import Reader
from ortgrad.tools.data.record import Record
from ortgrad.tools.data.source import Choices, Source
from ortgrad.tools.text import count
from ortgrad.tools.train.balance import balanced_weights
from ortgrad.tools.train.checkpoints import LOSS, RunState, read_run_state
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.examples import checked_examples
from ortgrad.tools.train.loop.files import RunFiles
from ortgrad.tools.train.loop.run import TrainingRun
from ortgrad.tools.train.model import built_in_batch, set_picture_size
from ortgrad.tools.train.recipe import Recipe, Schedule
from ortgrad.tools.train.scoring.readout import OutputRecord, kind_of_loss
from ortgrad.tools.train.task import Task, choose_task
from ortgrad.tools.train.validation import trainer_scorer

BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Request:
    """Holds the flags that a resumed run is free to change."""

    model: Path
    data: Path
    val: Path | None
    output: Path
    checkpoint: Path
    log: Path | None
    html: Path | None
    resume_from: Path | None
    device: str
    threads: int | None


def set_up(
    request: Request, recipe: Recipe, given: Collection[str], display: Display
) -> TrainingRun:
    """Reads the model and the data, and returns a run that is ready for its next step.

    `given` names the fields of the recipe that the user set, as opposed to defaults.
    """
    # A bad device is refused first, because reading the data may take minutes.
    Placement.choose(request.device, request.threads)
    with blame(str(request.model)):
        model_checksum = zlib.crc32(read_bytes(request.model))
    source = request.resume_from
    require(source is None or source.exists(), f"{source}: there is no checkpoint to resume from")
    earlier = None if source is None else read_run_state(source)
    replaces = source is None and _holds_finished_run(request.checkpoint)
    if earlier is not None:
        with blame(str(source)):
            same = earlier.model_checksum == model_checksum
            require(same, f"this run began with another model than {request.model}")
            recipe = recipe.continuing(earlier.recipe, given)
    recipe.make_optimizer()

    model = load_model(request.model)
    reader = _reader(model, request, recipe, display)
    main, held_out = reader.read(request.data, request.val)
    names = class_names(main)
    if source is None:
        _adapt_input(model, names, reader)
        task = choose_task(model, main, names, recipe, given, display)
        recipe = dataclasses.replace(recipe, loss=task.loss)
        make = functools.partial(_new_trainer, model, request, task, main, given)
        trainer = make(recipe)
        if (fitted := _for_a_small_batch(model, trainer, recipe, given, display)) != recipe:
            trainer = make(recipe := fitted)
    else:
        trainer = Trainer.load(source, device=request.device, threads=request.threads)
        if "loss" in given and LOSS in trainer.attachments:
            same = read_loss(recipe.loss)[0] == trainer.attachments[LOSS]
            require(same, f"{source}: this run began with another loss than {recipe.loss} is now")

    training = checked_examples(main, names, reader.form, trainer, recipe)
    if held_out is None:
        training, validation = training.split(recipe.val_split, recipe.seed)
    else:
        validation = checked_examples(held_out, names, reader.form, trainer, recipe)
    schedule = Schedule(recipe, len(training), _batch_size(trainer, recipe, len(training)))
    if earlier is None and "epochs" not in given:
        schedule = schedule.lengthened()
    if reader.form is not None:
        reader.form.require_room(schedule.batch_size)
    _check_plan(schedule, validation)
    fields = dataclasses.asdict(schedule.recipe)
    state = RunState(fields, model_checksum, training.checksum(), schedule.length)
    if earlier is not None:
        with blame(str(source)):
            state = _continued(earlier, state, display)
    state.output_suffix = request.output.suffix
    facts = {"run": _summary(training, validation, schedule), "weights": trainer.summary}
    for line in facts.values():
        display.note(line)
    return TrainingRun(
        trainer,
        training,
        validation,
        trainer_scorer(trainer, schedule, names, request.threads, display),
        schedule,
        state,
        RunFiles(request.output, request.checkpoint, request.log, request.html, replaces, display),
        display,
        request.device,
        request.threads,
        {"model": str(request.model), "data": str(request.data), **facts},
    )


def _reader(model: ir.Model, request: Request, recipe: Recipe, display: Display) -> Reader:
    inputs = [describe_tensor(value) for value in model.graph.inputs if not value.is_initializer()]
    require(bool(inputs), f"{request.model}: the model has no input")
    output = shape_of(choose_output(model, recipe.loss_on))
    old = recipe.edition == 1
    with blame(str(request.model)):
        recorded = Record() if old else Record.read(model.metadata_props)
    choices = Choices(recipe.image_size, recipe.normalize, recipe.ignore_index, old)
    return Reader(inputs, output, recorded, choices, request.threads, display)


def _holds_finished_run(path: Path) -> bool:
    """Returns whether the checkpoint holds a finished run, which a new run may replace.

    A checkpoint that holds anything else is refused.
    """
    if not path.exists():
        return False
    state = read_run_state(path)
    stopped = f"{path}: it holds a run that stopped after step {state.step} of {state.length}"
    require(state.finished, f"{stopped}; add --resume, or delete it to start anew")
    return True


def _continued(earlier: RunState, fresh: RunState, display: Display) -> RunState:
    """Checks that an earlier run fits this command, and returns its state with the new length."""
    same = earlier.data_checksum == fresh.data_checksum
    require(same, "this run began with other training data, or another validation split")
    too_short = f"this run has made {count(earlier.step, 'step')}, not the {fresh.length} asked for"
    require(earlier.step <= fresh.length, too_short)
    if earlier.length != fresh.length and fresh.recipe["schedule"] != "constant":
        display.warn(f"the rate now follows the schedule of {count(fresh.length, 'step')}")
    display.note(f"Resuming after step {earlier.step:,}.")
    return dataclasses.replace(earlier, recipe=fresh.recipe, length=fresh.length)


def _adapt_input(model: ir.Model, names: list[str] | None, reader: Reader) -> None:
    """Gives the model the pictures' size, and records the data's classes and preprocessing."""
    if (form := reader.form) is not None:
        (value,) = (value for value in model.graph.inputs if not value.is_initializer())
        with blame(f"pictures of {form.size[0]}x{form.size[1]}"):
            set_picture_size(model, value, form)
    reader.record(names).write(model.metadata_props)


def _new_trainer(
    model: ir.Model,
    request: Request,
    task: Task,
    source: Source,
    given: Collection[str],
    recipe: Recipe,
) -> Trainer:
    chose_rates = recipe.optimizer != "adamw" or "lr" in given or "lr_scale" in given
    is_own_regression = recipe.loss not in LOSSES and is_float(source.targets.dtype)
    kind = "values" if is_own_regression else kind_of_loss(recipe.loss)
    OutputRecord(task.output, kind, recipe.ignore_index).write(model.metadata_props)
    trainer = Trainer(
        to_proto(model),
        loss=recipe.loss,
        optimizer=recipe.make_optimizer(),
        batch_norm=recipe.batch_norm,
        precision=recipe.precision,
        math=recipe.math,
        device=request.device,
        threads=request.threads,
        seed=recipe.seed,
        freeze=recipe.freeze,
        classes=task.classes,
        clip_norm=recipe.clip_norm,
        ignore_index=recipe.ignore_index,
        output=task.output,
        label_smoothing=recipe.label_smoothing,
        class_weights=_class_weights(model, recipe, task, source),
        lr_scales=dict(recipe.lr_scale) if chose_rates else "auto",
        no_decay=recipe.no_decay,
        accumulate=recipe.accumulate,
        ema=recipe.ema,
    )
    loss = read_loss(recipe.loss)[0]
    if isinstance(loss, bytes):
        takes = f"it takes {count(len(trainer.targets), 'target')}, but the data gives one"
        require(len(trainer.targets) == 1, f"{recipe.loss}: {takes}")
        trainer.attachments[LOSS] = loss
    return trainer


def _for_a_small_batch(
    model: ir.Model, trainer: Trainer, recipe: Recipe, given: Collection[str], display: Display
) -> Recipe:
    """Keeps a batch of a few examples from spoiling a model that has learnt on larger ones."""
    size = built_in_batch(trainer.inputs) or recipe.batch_size or BATCH_SIZE
    if size >= FEWEST_EXAMPLES or not is_trained(model):
        return recipe
    has_norms = any("variance" in parameter_roles(node).values() for node in model.graph)
    if "batch_norm" not in given and (has_norms or trainer.restored_norms):
        display.note("Batch norm stays frozen, because the batch is too small for statistics.")
        recipe = dataclasses.replace(recipe, batch_norm="frozen")
    # A gradient's noise is inversely as the root of the batch's size, so the rate follows that.
    share = 1 if "lr" in given else min(math.sqrt(size * recipe.accumulate / BATCH_SIZE), 1)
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


def _check_plan(schedule: Schedule, validation: Examples) -> None:
    recipe = schedule.recipe
    has = f"the run has only {count(schedule.length, 'step')}"
    require(recipe.accumulate <= schedule.length, f"--accumulate is {recipe.accumulate}, but {has}")
    for flag, used in (("--keep best", recipe.keep == "best"), ("--patience", recipe.patience)):
        advice = "give --val, or a larger --val-split"
        require(len(validation) > 0 or not used, f"{flag} needs validation data; {advice}")


def _batch_size(trainer: Trainer, recipe: Recipe, examples: int) -> int:
    fixed = built_in_batch(trainer.inputs)
    if fixed is None:
        return min(recipe.batch_size or BATCH_SIZE, examples)
    built_in = f"the model's batch size of {fixed} is built in"
    require(recipe.batch_size in (None, fixed), f"{built_in}; export it with a dynamic batch axis")
    require(examples >= fixed, f"{built_in}, but there are only {count(examples, 'example')}")
    return fixed


def _summary(training: Examples, validation: Examples, schedule: Schedule) -> str:
    size = "" if training.form is None else " at {}x{}".format(*training.form.size)
    steps = f"{count(schedule.length, 'step')} of {schedule.batch_size}"
    held = f"{len(validation):,}" if len(validation) else "none"
    return f"Training on {count(len(training), 'example')}{size} for {steps}; {held} held out."
