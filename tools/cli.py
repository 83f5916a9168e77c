"""The `ortgrad` command. Each command imports what it needs, so that `--help` stays quick."""

import sys
from pathlib import Path
from typing import Any

import click

from ortgrad.opset.errors import OrtGradError
from ortgrad.tools import flags
from ortgrad.tools.bench_command import bench
from ortgrad.tools.export_command import export
from ortgrad.tools.train_command import train
from ortgrad.tools.validate_command import validate
from ortgrad.tools.words import printable

EXIT_BAD_INPUT = 2


class _Commands(click.Group):
    """Turns our errors into one line on standard error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OrtGradError as error:
            _tell(f"Error: {error}")
        except MemoryError:
            _tell("Error: out of memory")
        sys.exit(EXIT_BAD_INPUT)


def _tell(message: str) -> None:
    click.echo(printable(message), err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ortgrad")
def main() -> None:
    """Convolution gradients, resize gradients and bf16 batch norm for ONNX Runtime.

    Exit status: 0 on success, 1 if a check failed, 2 for bad usage or input.
    """


@main.command()
def info() -> None:
    """Show versions, the instruction set, devices and the library's path."""
    from ortgrad.kernels import devices, library
    from ortgrad.tools.environment import describe_environment

    facts = describe_environment() | {
        "devices": "; ".join(devices.describe_devices()),
        "library": library.get_library_path(),
    }
    for name, value in facts.items():
        click.echo(f"{name:<17}{value}")


@main.command()
@click.argument("model", type=flags.PATH)
@flags.output
@flags.precision
@flags.math
def convert(model: Path, output: Path, precision: str | None, math: str | None) -> None:
    """Rewrite MODEL to run on ortgrad's operators."""
    from ortgrad.graphs.convert import convert_model
    from ortgrad.graphs.files import write_model
    from ortgrad.opset.table import operator_of

    conversion = convert_model(model, precision=precision, math=math)
    for node in conversion.left_to_ort:
        _tell(f"Warning: {node}")
    write_model(conversion.model, output)
    ours = sum(operator_of(node) is not None for node in conversion.model.graph.all_nodes())
    click.echo(f"Wrote {click.format_filename(output)}: {ours} node(s) run on ortgrad's kernels.")


@main.command()
@click.argument("model", type=flags.PATH)
@flags.output
def lower(model: Path, output: Path) -> None:
    """Rewrite MODEL as standard ONNX that runs without ortgrad."""
    from ortgrad.graphs.files import write_model
    from ortgrad.graphs.loading import load_model
    from ortgrad.graphs.lower import lower_model

    write_model(lower_model(load_model(model)), output)
    click.echo(f"Wrote {click.format_filename(output)}.")


main.add_command(validate)
main.add_command(export)
main.add_command(train)
main.add_command(bench)
