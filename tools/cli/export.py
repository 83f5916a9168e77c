"""Defines `ortgrad export`. Heavy imports wait until it runs, so that `--help` stays quick."""

from pathlib import Path

import click

from ortgrad.tools.console import say


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path), required=False)
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--list", "list_only", is_flag=True, help="List the cases, and write nothing.")
@click.option("--standard", is_flag=True, help="Write standard ONNX, which stock ORT runs.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The seed of the inputs.")
def export(
    folder: Path | None, names: tuple[str, ...], list_only: bool, standard: bool, seed: int
) -> None:
    """Write test cases as ONNX backend-test folders, DIR/NAME.

    A NAME is one from --list, a pattern such as 'wgrad_*', or a problem string such as
    wgrad:bf16:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5. Without any, writes every case.
    """
    from ortgrad.tools.cases.catalogue import select_cases
    from ortgrad.tools.cases.export import export_cases

    if list_only:
        for name, case in select_cases(names).items():
            say(name if name == case.summary else f"{name:<36} {case.summary}")
        return
    if folder is None:
        raise click.UsageError("Missing argument 'DIR'.")
    for path in export_cases(folder, select_cases(names), standard=standard, seed=seed):
        say(f"Wrote {path}")
