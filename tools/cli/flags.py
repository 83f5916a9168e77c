"""Defines the flags that several commands share."""

import contextlib
import re
from collections.abc import Callable
from math import isfinite
from pathlib import Path
from typing import Any

import click

_IMAGENET = "0.485,0.456,0.406/0.229,0.224,0.225"
PRECISIONS = ("fp32", "bf16", "fp16")
# Click does not check paths, because our readers and writers report a bad one in a single line.
PATH = click.Path(path_type=Path, readable=False)


def use_device(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """Makes a GPU that is named by its number current, so that the command opens no other."""
    if text and text.startswith("cuda:"):
        from ortgrad.kernels.devices import choose_gpu, make_current
        from ortgrad.opset.core.errors import OrtGradError

        with contextlib.suppress(OrtGradError):  # The command reports it, in its turn.
            make_current(choose_gpu(text))
    return text


def _parse_shapes(
    ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=\s*([0-9]{1,18}(?:\s*[,xX]\s*[0-9]{1,18})*)\s*", text)
        if match is None:
            raise click.BadParameter(f"{text!r} should look like x=2,3,64,64")
        sizes = [int(size) for size in re.split("[,xX]", match[2])]
        if shapes.setdefault(match[1], sizes) != sizes:
            raise click.BadParameter(f"{match[1]!r} is given two shapes")
    return shapes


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
    if not all(map(isfinite, mean + std)) or min(std) <= 0:
        raise click.BadParameter("each number must be finite, and each STD above 0")
    return mean, std


_Decorator = Callable[[Callable[..., None]], Callable[..., None]]
output: _Decorator = click.option(
    "-o", "--output", type=PATH, required=True, help="The file to write."
)
precision: _Decorator = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="The activations' type. By default, the file's own.",
)
math: _Decorator = click.option(
    "--math",
    type=click.Choice(("fast", "strict", "tf32")),
    help="The arithmetic of every convolution. By default, each node's own.",
)
threads: _Decorator = click.option(
    "--threads",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="The number of CPU threads. By default, one for each usable core.",
)
shapes: _Decorator = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_parse_shapes,
    metavar="NAME=2,3,64,64",
    help="The shape of a random input. May be repeated.",
)
device: _Decorator = click.option(
    "--device", default="auto", callback=use_device, help="auto, cpu, cuda or cuda:N."
)
normalize: _Decorator = click.option(
    "--normalize",
    metavar="imagenet|MEAN/STD",
    callback=_normalize,
    help="Applied to pixels from 0 to 1: one number each, or one for each channel.",
)
image_size: _Decorator = click.option(
    "--image-size",
    metavar="H[xW]",
    callback=_image_size,
    help="Resize pictures to this. By default, the model's size, or else the data's.",
)
