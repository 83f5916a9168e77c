"""Runs a command in all the processes of an MPI job, with one voice and one exit status."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from ortgrad.opset.core.errors import DeviceError, InputError, OrtGradError
from ortgrad.opset.core.signals import signals_deferred
from ortgrad.tools.console import EXIT_BAD_INPUT

if TYPE_CHECKING:
    from ortgrad.graphs.training.parallel.group import Group

# The launchers of MPICH, Open MPI and Slurm give the number of processes in these.
_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_EXIT_ABORTED = 1  # This is click's status for Ctrl-C.


class MpiCommand(click.Command):
    """A command with an --mpi flag. All its processes must exit together, with one status.

    It joins the job before it reads the flags, since a process that exited over a bad one would
    leave the others waiting for it in MPI's start-up.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--mpi" not in args or {*ctx.help_option_names} & {*args}:
            return super().parse_args(ctx, args)
        with _in_the_job() as group:
            try:
                rest = super().parse_args(ctx, args)
            except click.UsageError as error:
                raise InputError(error.format_message()) from error
            group.meet("reading the flags")
        return rest

    def invoke(self, ctx: click.Context) -> None:
        with _in_the_job() if ctx.params["mpi"] else _suggesting_mpi():
            super().invoke(ctx)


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
    if group.size == 1 and (launched := _launched()) != "1":
        cause = f"the launcher started {launched} processes, but MPI finds this one alone"
        advice = "use the mpiexec of the MPI library that mpi4py loads, or give srun its --mpi type"
        raise DeviceError(f"{cause}; {advice}")
    return group


def _launched() -> str:
    return next(filter(None, map(os.environ.get, _LAUNCHED)), "1")


@contextlib.contextmanager
def _in_the_job() -> Iterator["Group"]:
    with contextlib.ExitStack() as stack:
        with signals_deferred([signal.SIGINT]):  # Ctrl-C waits until the others can be told of it.
            group = join_job()
            stack.enter_context(_one_voice(group))
        yield group


@contextlib.contextmanager
def _suggesting_mpi() -> Iterator[None]:
    """Advises --mpi if a launcher's processes want one file, as they then mean to be one run."""
    from ortgrad.graphs.files.writing import FileInUse

    try:
        yield
    except FileInUse as error:
        if (launched := _launched()) == "1":
            raise
        advice = f"add --mpi if the {launched} processes of this job are to train together"
        raise InputError(f"{error}; {advice}") from error


@contextlib.contextmanager
def _one_voice(group: "Group") -> Iterator[None]:
    """Ends all the processes on an error in any, and leaves its message to the first."""
    try:
        with group.sharing_errors():
            yield
    except (OrtGradError, MemoryError, click.UsageError, KeyboardInterrupt) as error:
        if group.is_first:
            raise
        sys.exit(_EXIT_ABORTED if isinstance(error, KeyboardInterrupt) else EXIT_BAD_INPUT)
