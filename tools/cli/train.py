"""Defines `ortgrad train`. Heavy imports wait until it runs, so that `--help` stays quick."""

import functools
import math
import os
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ortgrad.opset.core.errors import require
from ortgrad.tools.cli import flags

_IMAGENET = "0.485,0.456,0.406/0.229,0.224,0.225"
_AUGMENTATIONS = ("flip", "crop", "rotate", "color")
_POSITIVE = click.IntRange(min=1)
_SIGNAL_STATUS = 128  # Shells report a signal as this plus its number.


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


def _image_size(_context: click.Context, _flag: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    found = re.fullmatch(r"([1-9]\d{0,4})(?:[x,]([1-9]\d{0,4}))?", text.strip().lower())
    if found is None:
        raise click.BadParameter(f"{text!r} is not a size such as 224 or 120x160")
    return int(found[1]), int(found[2] or found[1])


def _normalize(_context: click.Context, _flag: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    halves = (_IMAGENET if text.lower() == "imagenet" else text).split("/")
    try:
        mean, std = (tuple(map(float, half.split(","))) for half in halves)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither imagenet nor like {_IMAGENET}") from None
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise click.BadParameter("each number must be finite, and each STD above 0")
    return mean, std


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


@click.command(context_settings={"show_default": True})
@click.argument("model", type=flags.PATH)
@click.option("--data", type=flags.PATH, required=True, help="An .npz file, or a folder.")
@flags.output
@click.option("--val", type=flags.PATH, help="Validation data, of either kind.")
@click.option("--val-split", default=0.1, callback=_share, help="Or, the share to hold out.")
@click.option(
    "--image-size",
    metavar="H[xW]",
    callback=_image_size,
    help="Resize pictures to this. By default, the model's size, or else the data's.",
)
@click.option(
    "--normalize",
    metavar="imagenet|MEAN/STD",
    callback=_normalize,
    help="Applied to pixels from 0 to 1: one number each, or one for each channel.",
)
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
    type=click.Choice(("cross_entropy", "binary_cross_entropy", "mse", "l1")),
    default="cross_entropy",
)
@click.option("--loss-on", metavar="NAME", help="The output to train, if there are several.")
@click.option("--ignore-index", default=-100, help="The label that counts for nothing.")
@click.option("--epochs", type=_POSITIVE, default=5, help="Passes over the data.")
@click.option("--steps", type=_POSITIVE, help="The run's length in batches, in place of epochs.")
@click.option("--batch-size", type=_POSITIVE, help="By default 32, unless the model fixes it.")
@click.option("--optimizer", type=_OptimizerName(), default="adamw")
@click.option("--lr", default=1e-3, help="The learning rate at the schedule's peak.")
@click.option(
    "--schedule", type=click.Choice(("one-cycle", "cosine", "constant")), default="one-cycle"
)
@click.option("--momentum", default=0.9, help="SGD's momentum, or AdamW's first beta.")
@click.option("--weight-decay", type=float, help="By default 0.01 for AdamW, and 0 for SGD.")
@click.option("--clip-norm", type=float, help="The most that the gradient's L2 norm may be.")
@flags.precision
@flags.math
@click.option("--seed", type=click.IntRange(min=0), default=0, help="Decides all that is random.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--threads", type=_POSITIVE, help="By default, one for each usable core.")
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
def train(
    model: Path,
    data: Path,
    output: Path,
    val: Path | None,
    device: str,
    threads: int | None,
    checkpoint: Path | None,
    checkpoint_every: int,
    resume: bool,
    **choices: Any,
) -> None:
    """Train MODEL, and write it as standard ONNX.

    The data is an .npz file with arrays x and y, a folder with a subfolder of pictures for each
    class, or a folder with images/ and masks/. Ctrl-C saves a checkpoint, and the same command
    with --resume continues from it.
    """
    from ortgrad.graphs.files.writing import locked
    from ortgrad.tools.train.checkpoints import checkpoint_to_resume, default_checkpoint
    from ortgrad.tools.train.display import Display
    from ortgrad.tools.train.recipe import EDITION, Recipe
    from ortgrad.tools.train.start import Request, set_up

    source = click.get_current_context().get_parameter_source
    given = {name for name in choices if source(name) is not ParameterSource.DEFAULT}
    if {"epochs", "steps"} <= given:
        raise click.UsageError("Give --epochs or --steps, not both.")
    if val is not None and "val_split" in given:
        raise click.UsageError("Give --val or --val-split, not both.")

    own = checkpoint or default_checkpoint(output)
    _check_outputs(model, {"--data": data, "--val": val}, output, own)
    display = Display()
    with locked(own), display.showing_warnings():
        resume_from = (checkpoint or checkpoint_to_resume(output)) if resume else None
        request = Request(model, data, val, output, own, resume_from, device, threads)
        with locked(resume_from) if resume_from and resume_from != own else nullcontext():
            run = set_up(request, Recipe(**choices, edition=EDITION), given, display)
        stopped_by = run.finish(checkpoint_every)
    if stopped_by is not None:
        sys.exit(_SIGNAL_STATUS + stopped_by)


def _check_outputs(
    model: Path, data: dict[str, Path | None], output: Path, checkpoint: Path
) -> None:
    """Refuses an output or a checkpoint that would overwrite the model, the data or a run."""
    from ortgrad.graphs.files.models import model_files
    from ortgrad.graphs.files.writing import check_outputs
    from ortgrad.graphs.training.run.checkpoint import is_checkpoint
    from ortgrad.tools.data.folders.layout import pictures_at_risk

    written = [("--output", output), ("--checkpoint", checkpoint)]
    check_outputs(written, [*model_files("MODEL", model), *data.items()])
    for flag, path in data.items():
        if path is not None and os.path.isdir(path):  # noqa: PTH112 (never raises)
            pictures = pictures_at_risk(path, [output, checkpoint])
            check_outputs(written, [(f"a picture of {flag}", each) for each in pictures])
    require(not is_checkpoint(output), f"{output}: --output would overwrite a checkpoint")
