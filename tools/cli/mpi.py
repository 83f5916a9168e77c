"""Runs a command in all the processes of an MPI job, with one voice and one exit status."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ortgrad.opset.core.errors import DeviceError, InputError, OrtGradError
from ortgrad.tools.console import EXIT_BAD_INPUT

if TYPE_CHECKING:
    from ortgrad.graphs.training.parallel.group import Group

# The launchers of MPICH, Open MPI and Slurm give the number of processes in these.
_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_EXIT_ABORTED = 1  # This is click's status for Ctrl-C.


class MpiCommand(click.Command):
    """Joins the job before it reads the flags.

    A process that exited over a bad flag would leave the others waiting for it in MPI's start-up.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--mpi" not in args or {*ctx.help_option_names} & {*args}:
            return super().parse_args(ctx, args)
        with one_voice(group := join_job()):
            try:
                rest = super().parse_args(ctx, args)
            except click.UsageError as error:
                raise InputError(error.format_message()) from error
            group.meet("reading the flags")
        return rest


def join_job() -> "Group":
    try:
        from ortgrad.graphs.training.parallel.mpi import world
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no library.
        advice = (
            "in ortgrad's checkout run `pip install '.[mpi]'`, and add `mpich` if you have no MPI"
        )
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"--mpi needs mpi4py and an MPI library ({cause}); {advice}") from error
    group = world()
    launched = next(filter(None, map(os.environ.get, _LAUNCHED)), "1")
    if group.size == 1 and launched != "1":
        cause = f"the launcher started {launched} processes, but MPI finds this one alone"
        raise DeviceError(f"{cause}; use the launcher of the MPI library that mpi4py loads")
    return group


@contextlib.contextmanager
def one_voice(group: "Group") -> Iterator[None]:
    """Ends all the processes on an error in any, and leaves its message to the first."""
    try:
        with group.sharing_errors():
            yield
    except (OrtGradError, MemoryError, click.UsageError, KeyboardInterrupt) as error:
        if group.is_first:
            raise
        sys.exit(_EXIT_ABORTED if isinstance(error, KeyboardInterrupt) else EXIT_BAD_INPUT)
