"""Defines the `ortgrad` command.

Each subcommand imports what it needs only when it runs, so that `--help` stays quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ortgrad.tools.cli import bench, export, flags, train, use, validate
from ortgrad.tools.console import messages_as_text, say, tell

if TYPE_CHECKING:
    import onnx_ir as ir


class _Commands(click.Group):
    """Turns errors and warnings into one line each on standard error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with messages_as_text():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with messages_as_text():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ortgrad")
def main() -> None:
    """Convolution gradients, resize gradients and bf16 batch norm for ONNX Runtime.

    Exit status: 0 on success, 1 if a check failed, 2 for bad usage or input.
    """


@main.command(short_help="Show versions, devices and the library's path.")
def info() -> None:
    """Show versions, the instruction set, devices and the library's path."""
    from ortgrad.kernels import devices, library
    from ortgrad.tools.report.environment import describe_environment

    fields = describe_environment() | {
        "devices": "; ".join(devices.describe_devices()),
        "library": library.get_library_path(),
    }
    for name, value in fields.items():
        say(f"{name:<17}{value}")


@main.command()
@click.argument("model", type=flags.PATH)
@flags.output
@flags.precision
@flags.math
@click.option(
    "--optimize",
    is_flag=True,
    help="Write the fused graph that a CPU session runs. It also runs without the library.",
)
def convert(
    model: Path, output: Path, precision: str | None, math: str | None, optimize: bool
) -> None:
    """Rewrite MODEL to run on ortgrad's operators."""
    from ortgrad.graphs.convert.api import converted_file
    from ortgrad.graphs.files.models import write_model
    from ortgrad.opset.core.operator import DOMAIN

    source = _read_for(output, model)
    converted, cautions = converted_file(source, precision=precision, math=math, optimize=optimize)
    for message in cautions:
        tell(f"Warning: {message}")
    write_model(converted, output)
    ours = sum(node.domain.startswith(DOMAIN) for node in converted.graph.all_nodes())
    say(f"Wrote {output}: {ours} node(s) run on ortgrad's kernels.")


@main.command()
@click.argument("model", type=flags.PATH)
@flags.output
def lower(model: Path, output: Path) -> None:
    """Rewrite MODEL as standard ONNX that runs without ortgrad."""
    from ortgrad.graphs.convert.lower import lowered_file
    from ortgrad.graphs.files.loading import load_model
    from ortgrad.graphs.files.models import write_model

    write_model(lowered_file(load_model(_read_for(output, model))), output)
    say(f"Wrote {output}.")


def _read_for(output: Path, path: Path) -> "ir.Model":
    """Read the model, and refuse an output that would replace any of its files."""
    from ortgrad.graphs.files.models import model_files, read_model
    from ortgrad.graphs.files.writing import check_outputs

    model = read_model(path)
    check_outputs([("--output", output)], model_files("MODEL", path, model))
    return model


main.add_command(validate.validate)
main.add_command(export.export)
main.add_command(train.train)
main.add_command(use.predict)
main.add_command(use.evaluate)
main.add_command(bench.bench)
