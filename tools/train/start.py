"""Sets up a new or resumed training run. Bad input is refused here, before the first step."""

import dataclasses
import zlib
from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from ortgrad.graphs.files.loading import load_model
from ortgrad.graphs.files.models import read_bytes
from ortgrad.graphs.ir.editing import fed_inputs
from ortgrad.graphs.training.build.custom_loss import describe_tensor
from ortgrad.graphs.training.build.losses import LOSSES
from ortgrad.graphs.training.build.model_import import read_loss
from ortgrad.graphs.training.head.meaning import choose_output
from ortgrad.graphs.training.parallel.agreement import agree, fingerprint
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.graphs.training.run.bound import Placement
from ortgrad.graphs.training.trainer import Trainer
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.shapes import shape_of
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.data.labels import class_names
from ortgrad.tools.data.reader import Reader
from ortgrad.tools.data.record import Record
from ortgrad.tools.data.source import Choices
from ortgrad.tools.text import count
from ortgrad.tools.train.checkpoints import LOSS, RunState, read_run_state
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.examples import checked_examples
from ortgrad.tools.train.loop.files import NoFiles, RunFiles
from ortgrad.tools.train.loop.run import TrainingRun
from ortgrad.tools.train.model import built_in_batch, set_picture_size
from ortgrad.tools.train.new_trainer import BATCH_SIZE, new_trainer
from ortgrad.tools.train.recipe import Recipe, Schedule
from ortgrad.tools.train.task import choose_task
from ortgrad.tools.train.validation import trainer_scorer

_MOST_LEFT_OF_THE_START = 0.1  # This is the share of the first weights in a moving average.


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
    group: Group


def set_up(
    request: Request, recipe: Recipe, given: Collection[str], display: Display
) -> TrainingRun:
    """Reads the model and the data, and returns a run that is ready for its next step.

    `given` names the fields of the recipe that the user set, as opposed to defaults.
    """
    # A bad device is refused first, because reading the data may take minutes.
    group = request.group
    placement = Placement.choose(request.device, request.threads, group)
    with blame(str(request.model)):
        model_checksum = zlib.crc32(read_bytes(request.model))
    source = request.resume_from
    earlier = None if source is None else read_run_state(source)
    replaces = group.is_first and source is None and _holds_finished_run(request.checkpoint)
    if earlier is not None:
        with blame(str(source)):
            same = earlier.model_checksum == model_checksum
            require(same, f"this run began with another model than {request.model}")
            recipe = recipe.continuing(earlier.recipe, given)
    recipe.make_optimizer()
    agree(group, "starting", {"their model": fingerprint(model_checksum), **_flags(recipe, given)})

    model = load_model(request.model)
    reader = _reader(model, request, recipe, display)
    main, held_out = reader.read(request.data, request.val)
    names = class_names(main)
    if source is None:
        _adapt_input(model, names, reader)
        task = choose_task(model, main, names, recipe, given, display)
        trainer, recipe = new_trainer(model, task, main, recipe, given, placement, display, group)
    else:
        trainer = Trainer.load(source, device=request.device, threads=request.threads, comm=group)
        if "loss" in given and LOSS in trainer.attachments:
            same = read_loss(recipe.loss)[0] == trainer.attachments[LOSS]
            require(same, f"{source}: this run began with another loss than {recipe.loss} is now")

    training = checked_examples(main, names, reader.form, trainer, recipe)
    if held_out is None:
        training, validation = training.split(recipe.val_split, recipe.seed)
    else:
        validation = checked_examples(held_out, names, reader.form, trainer, recipe)
    schedule = Schedule(
        recipe, len(training), _batch_size(trainer, recipe, len(training), group.size)
    )
    if earlier is None and "epochs" not in given:
        schedule = schedule.lengthened()
    if reader.form is not None:
        reader.form.require_room(schedule.batch_size)
    _check_plan(schedule, validation, display)
    _check_shares(schedule, trainer, group, display)
    fields = dataclasses.asdict(schedule.recipe)
    state = RunState(fields, model_checksum, training.checksum(), schedule.length)
    if held_out is not None and (recipe.keep == "best" or recipe.patience):
        state.validation_checksum = validation.checksum()
    if group.size > 1:
        held = state.validation_checksum or (validation.checksum() if held_out else 0)
        data = {"their training data": state.data_checksum, "their validation data": held}
        agree(group, "starting", {name: fingerprint(checksum) for name, checksum in data.items()})
    if earlier is not None:
        with blame(str(source)):
            state = _continued(earlier, state, display)
    state.output_suffix = request.output.suffix
    facts = {"run": _summary(training, validation, schedule, group), "weights": trainer.summary}
    for line in facts.values():
        display.note(line)
    files = RunFiles if group.is_first else NoFiles
    return TrainingRun(
        trainer,
        training,
        validation,
        trainer_scorer(trainer, schedule, names, placement, display, group),
        schedule,
        state,
        files(request.output, request.checkpoint, request.log, request.html, replaces, display),
        display,
        placement,
        group,
        {"model": str(request.model), "data": str(request.data), **facts},
    )


def _flags(recipe: Recipe, given: Collection[str]) -> dict[str, object]:
    """Returns the flags that decide the result. A loss's file is compared by its contents later."""
    values = dataclasses.asdict(recipe) | ({} if recipe.loss in LOSSES else {"loss": "a file"})
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return flags | {"the flags that they were given": sorted(given)}


def _reader(model: ir.Model, request: Request, recipe: Recipe, display: Display) -> Reader:
    inputs = [describe_tensor(value) for value in fed_inputs(model.graph)]
    require(bool(inputs), f"{request.model}: the model has no input")
    output = shape_of(choose_output(model, recipe.loss_on))
    old = recipe.edition == 1
    with blame(str(request.model)):
        recorded = Record() if old else Record.read(model.metadata_props)
    choices = Choices(recipe.image_size, recipe.normalize, recipe.ignore_index, old)
    return Reader(
        inputs,
        output,
        recorded,
        choices,
        request.threads or request.group.threads,
        display,
        request.group,
    )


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
    same = earlier.validation_checksum in (None, fresh.validation_checksum)
    require(same, "this run began with other validation data, on which its best epoch was chosen")
    too_short = f"this run has made {count(earlier.step, 'step')}, not the {fresh.length} asked for"
    require(earlier.step <= fresh.length, too_short)
    if earlier.length != fresh.length and fresh.recipe["schedule"] != "constant":
        display.warn(f"the rate now follows the schedule of {count(fresh.length, 'step')}")
    display.note(f"Resuming after step {earlier.step:,}.")
    return dataclasses.replace(
        earlier,
        recipe=fresh.recipe,
        length=fresh.length,
        validation_checksum=fresh.validation_checksum,
    )


def _adapt_input(model: ir.Model, names: list[str] | None, reader: Reader) -> None:
    """Gives the model the pictures' size, and records the data's classes and preprocessing."""
    if (form := reader.form) is not None:
        (value,) = fed_inputs(model.graph)
        with blame(f"pictures of {form.size[0]}x{form.size[1]}"):
            set_picture_size(model, value, form)
    reader.record(names).write(model.metadata_props)


def _check_plan(schedule: Schedule, validation: Examples, display: Display) -> None:
    recipe = schedule.recipe
    has = f"the run has only {count(schedule.length, 'step')}"
    require(recipe.accumulate <= schedule.length, f"--accumulate is {recipe.accumulate}, but {has}")
    for flag, used in (("--keep best", recipe.keep == "best"), ("--patience", recipe.patience)):
        advice = "give --val, or a larger --val-split"
        require(len(validation) > 0 or not used, f"{flag} needs validation data; {advice}")
    updates = schedule.length // recipe.accumulate
    if recipe.ema and (left := recipe.ema**updates) > _MOST_LEFT_OF_THE_START:
        display.warn(
            f"after {count(updates, 'update')}, the average of --ema {recipe.ema:g} is still "
            f"{left:.0%} the untuned model; use a lower decay, or a longer run"
        )


def _check_shares(schedule: Schedule, trainer: Trainer, group: Group, display: Display) -> None:
    idle = group.size - schedule.batch_size // (built_in_batch(trainer.inputs) or 1)
    if idle > 0:
        leaves = f"a batch of {schedule.batch_size} leaves {idle} of the {group.size} processes"
        display.warn(f"{leaves} without an example; --batch-size is the whole batch")


def _batch_size(trainer: Trainer, recipe: Recipe, examples: int, processes: int) -> int:
    fixed = built_in_batch(trainer.inputs)
    if fixed is None:
        return min(recipe.batch_size or BATCH_SIZE, examples)
    built_in = f"the model's batch size of {fixed} is built in"
    size, advice = recipe.batch_size or fixed, "export it with a dynamic batch axis"
    require(size % fixed == 0, f"{built_in}; {advice}")
    needs = f"a batch of {size} needs --mpi with {size // fixed} processes"
    require(size <= fixed * processes, f"{built_in}; {advice}, or else {needs}")
    require(examples >= size, f"{built_in}, but there are only {count(examples, 'example')}")
    return size


def _summary(training: Examples, validation: Examples, schedule: Schedule, group: Group) -> str:
    size = "" if training.form is None else " at {}x{}".format(*training.form.size)
    steps = f"{count(schedule.length, 'step')} of {schedule.batch_size}"
    steps += f", in {group.size} processes" if group.size > 1 else ""
    held = f"{len(validation):,}" if len(validation) else "none"
    return f"Training on {count(len(training), 'example')}{size} for {steps}; {held} held out."
