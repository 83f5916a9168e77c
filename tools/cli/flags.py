"""Defines the flags that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path

import click

PRECISIONS = ("fp32", "bf16", "fp16")
# Click does not check paths, because our readers and writers report a bad one in a single line.
PATH = click.Path(path_type=Path, readable=False)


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
