"""Defines `ortgrad train`. Heavy imports wait until it runs, so that `--help` stays quick."""

import dataclasses
import functools
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ortgrad.opset.core.errors import require
from ortgrad.tools.cli import flags
from ortgrad.tools.cli.guards import check_files
from ortgrad.tools.cli.mpi import MpiCommand, join_job

if TYPE_CHECKING:
    from ortgrad.tools.train.start import Request

_LOSSES = ("cross_entropy", "binary_cross_entropy", "dice", "dice_cross_entropy", "mse", "l1")
_AUGMENTATIONS = ("flip", "crop", "rotate", "color")
_POSITIVE = click.IntRange(min=1)


class _OptimizerName(click.Choice[str]):
    """Offers the names of the optimizer classes.

    They are looked up on first use, because importing them loads NumPy and ONNX, which would slow
    down every other command's start.
    """

    def __init__(self) -> None:
        self.case_sensitive = True

    @functools.cached_property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        from ortgrad.graphs.training.optimizers import OPTIMIZERS

        return tuple(sorted(map(str.lower, OPTIMIZERS)))


class _Loss(click.Choice[str]):
    """Offers the built-in losses, and also takes the path of a file."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value not in self.choices and not os.path.isfile(value):  # noqa: PTH113 (never raises)
            self.fail(
                f"{value!r} is neither one of {', '.join(self.choices)} nor a file", param, ctx
            )
        return str(value)


def _class_weights(_context: click.Context, _flag: click.Parameter, text: str | None) -> Any:
    if text is None or text == "balanced":
        return text
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither balanced nor like 1,2.5,1") from None


def _lr_scales(_context: click.Context, _flag: click.Parameter, texts: tuple[str, ...]) -> Any:
    scales = []
    for text in texts:
        try:
            pattern, factor = text.rsplit("=", 1)
            scales.append((pattern, float(factor)))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not PATTERN=FACTOR, as 'layer1.*=0.1'") from None
    return tuple(scales)


def _augment(_context: click.Context, _flag: click.Parameter, text: str | None) -> tuple[str, ...]:
    chosen = [] if text is None else text.lower().replace("colour", "color").split(",")
    for kind in map(str.strip, chosen):
        if kind not in _AUGMENTATIONS:
            raise click.BadParameter(f"{kind!r} is not one of {', '.join(_AUGMENTATIONS)}")
    return tuple(kind for kind in _AUGMENTATIONS if kind in map(str.strip, chosen))


def _share(_context: click.Context, _flag: click.Parameter, share: float) -> float:
    if not 0 <= share < 1:
        raise click.BadParameter(f"{share} is not at least 0 and under 1")
    return share


@click.command(cls=MpiCommand, context_settings={"show_default": True})
@click.argument("model", type=flags.PATH)
@click.option("--data", type=flags.PATH, required=True, help="An .npz file, or a folder.")
@flags.output
@click.option("--val", type=flags.PATH, help="Validation data, of either kind.")
@click.option("--val-split", default=0.1, callback=_share, help="Or, the share to hold out.")
@flags.image_size
@flags.normalize
@click.option(
    "--augment",
    metavar=",".join(_AUGMENTATIONS),
    callback=_augment,
    help="Change each training picture at random, in any of these ways.",
)
@click.option("--classes", type=_POSITIVE, help="Replace the last layer by one of this width.")
@click.option("--freeze", metavar="PATTERN", multiple=True, help="Weights to keep, as 'layer1.*'.")
@click.option(
    "--batch-norm",
    type=click.Choice(("batch", "frozen", "file")),
    default="batch",
    help="Whose statistics to use.",
)
@click.option(
    "--loss",
    type=_Loss(_LOSSES),
    default="cross_entropy",
    show_default=False,
    help="Or an ONNX file with one target. By default it is chosen from the model and the data.",
)
@click.option("--loss-on", metavar="NAME", help="The output to train, if there are several.")
@click.option("--ignore-index", default=-100, help="The label that counts for nothing.")
@click.option("--label-smoothing", default=0.0, help="The share of a label that is spread evenly.")
@click.option(
    "--class-weights",
    metavar="balanced|W,W,...",
    callback=_class_weights,
    help="How much each class counts in the loss.",
)
@click.option(
    "--epochs",
    type=_POSITIVE,
    default=5,
    show_default=False,
    help="Passes over the data. By default 5, and up to 20 for a small data set.",
)
@click.option("--steps", type=_POSITIVE, help="The run's length in batches, in place of epochs.")
@click.option("--batch-size", type=_POSITIVE, help="By default 32, unless the model fixes it.")
@click.option("--optimizer", type=_OptimizerName(), default="adamw")
@click.option(
    "--lr",
    default=1e-3,
    help="The rate at the schedule's peak. Unless it is given, it is fitted to each layer.",
)
@click.option(
    "--schedule", type=click.Choice(("one-cycle", "cosine", "constant")), default="one-cycle"
)
@click.option("--momentum", default=0.9, help="SGD's momentum, or AdamW's first beta.")
@click.option("--weight-decay", type=float, help="By default 0.01 for AdamW, and 0 for SGD.")
@click.option(
    "--lr-scale",
    metavar="PATTERN=FACTOR",
    multiple=True,
    callback=_lr_scales,
    help="Multiply the rate of some weights.",
)
@click.option("--no-decay", metavar="PATTERN", multiple=True, help="Weights that do not decay.")
@click.option(
    "--accumulate", metavar="N", type=_POSITIVE, default=1, help="Update once in this many batches."
)
@click.option("--ema", metavar="DECAY", type=float, help="Write a moving average of the weights.")
@click.option("--clip-norm", type=float, help="The most that the gradient's L2 norm may be.")
@flags.precision
@flags.math
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides all that is random.")
@click.option(
    "--keep",
    type=click.Choice(("last", "best")),
    default="last",
    help="Write the last model, or that of the epoch that validated best.",
)
@click.option(
    "--patience", metavar="N", type=_POSITIVE, help="Stop after this many epochs without progress."
)
@click.option("--log", type=flags.PATH, metavar="FILE", help="Write JSON Lines as the run goes.")
@click.option("--html", type=flags.PATH, metavar="FILE", help="Write the results as a web page.")
@flags.device
@click.option(
    "--threads", type=_POSITIVE, help="By default, one for each usable core, shared out with --mpi."
)
@click.option(
    "--checkpoint",
    type=flags.PATH,
    help="By default NAME.ckpt for NAME.onnx, or else OUTPUT.run.ckpt.",
)
@click.option(
    "--checkpoint-every",
    metavar="STEPS",
    type=_POSITIVE,
    default=500,
    help="Save this often, as well as after each epoch.",
)
@click.option("--resume", is_flag=True, help="Continue from the checkpoint.")
@click.option("--mpi", is_flag=True, help="Train in all the processes that mpiexec has started.")
def train(
    model: Path,
    data: Path,
    output: Path,
    val: Path | None,
    log: Path | None,
    html: Path | None,
    device: str,
    threads: int | None,
    checkpoint: Path | None,
    checkpoint_every: int,
    resume: bool,
    mpi: bool,
    **choices: Any,
) -> None:
    """Train MODEL, and write it as standard ONNX.

    The data is an .npz file with arrays x and y, a folder with a subfolder of pictures for each
    class, or a folder with images/ and masks/. Ctrl-C saves a checkpoint, and the same command
    with --resume continues from it.
    """
    from ortgrad.graphs.training.parallel.agreement import agree
    from ortgrad.graphs.training.parallel.files import everywhere
    from ortgrad.graphs.training.parallel.group import ALONE
    from ortgrad.tools.train.checkpoints import default_checkpoint
    from ortgrad.tools.train.display import Display
    from ortgrad.tools.train.loop.ending import finish
    from ortgrad.tools.train.recipe import EDITION, Recipe
    from ortgrad.tools.train.start import Request, set_up

    group = join_job() if mpi else ALONE
    display = Display(silent=not group.is_first)
    with ExitStack() as locks, display.showing_warnings():
        source = click.get_current_context().get_parameter_source
        given = {name for name in choices if source(name) is not ParameterSource.DEFAULT}
        if {"epochs", "steps"} <= given:
            raise click.UsageError("Give --epochs or --steps, not both.")
        if val is not None and "val_split" in given:
            raise click.UsageError("Give --val or --val-split, not both.")
        agree(group, "starting", {"--resume": resume})

        own = checkpoint or default_checkpoint(output)
        request = Request(model, data, val, output, own, log, html, None, device, threads, group)
        if group.is_first:
            _claim_files(request, choices["loss"], locks)
        with ExitStack() as reading:
            if resume:
                path = _claim_resumed(request, checkpoint, reading) if group.is_first else own
                path = reading.enter_context(everywhere(path, group, trusts_own=False))
                request = dataclasses.replace(request, resume_from=path)
            run = set_up(request, Recipe(**choices, edition=EDITION), given, display)
        sys.exit(finish(run, checkpoint_every))


def _claim_files(request: "Request", loss: str, locks: ExitStack) -> None:
    """Refuses an output that would replace something of value, and locks those of a whole run."""
    from ortgrad.graphs.files.models import model_files
    from ortgrad.graphs.files.writing import locked

    written = {
        "--output": request.output,
        "--checkpoint": request.checkpoint,
        "--log": request.log,
        "--html": request.html,
    }
    read = [("--data", request.data), ("--val", request.val)]
    loss_files = [] if loss in _LOSSES else model_files("--loss", loss)
    check_files(list(written.items()), request.model, [*read, *loss_files])
    for path in filter(None, (request.checkpoint, request.log)):
        locks.enter_context(locked(path))


def _claim_resumed(request: "Request", named: Path | None, locks: ExitStack) -> Path:
    """Returns the checkpoint that --resume reads, and locks it."""
    from ortgrad.graphs.files.writing import locked
    from ortgrad.tools.train.checkpoints import checkpoint_to_resume

    path = named or checkpoint_to_resume(request.output)
    require(path.exists(), f"{path}: there is no checkpoint to resume from")
    if path != request.checkpoint:
        locks.enter_context(locked(path))
    return path
