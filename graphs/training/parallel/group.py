"""Defines what training asks of the processes that do it together."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import Array


class Group:
    """Stands for the processes of a run. This class is one process by itself, and needs no MPI.

    Processes wait for each other only in a meeting, and one that fails brings its error to the next
    meeting of the others, whichever that is. So an error cannot leave a process waiting.
    """

    rank, size = 0, 1
    machine: Sequence[int] = (0,)  # The ranks of the processes on this machine.
    threads: int | None = None  # This process's share of the machine's cores, unless it is alone.
    meetings = 0  # The number of meetings so far, which is the same in all processes.

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, count: int, unit: int = 1) -> slice:
        """Returns this process's part of so many items, in whole units. It may be empty."""
        each, rest = divmod(-(-count // unit), self.size)
        start, stop = (each * rank + min(rank, rest) for rank in (self.rank, self.rank + 1))
        return slice(min(start * unit, count), min(stop * unit, count))

    def meet(self, occasion: str, value: Any = None) -> list[Any]:
        """Returns the value of each process, or raises the error of one that has failed.

        A value is JSON that may hold arrays. `occasion` completes the words "process 1 is ...".
        """
        with self.meeting(occasion, value) as values:
            return values

    @contextlib.contextmanager
    def meeting(self, occasion: str, value: Any = None) -> Iterator[list[Any]]:
        """Meets the others, and defers signals to the block's end, so all or none carry it out."""
        yield [value]

    def add_up(self, array: Array) -> None:
        """Replaces a flat array by its sum over the processes. Call it only inside a meeting."""

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Takes an exception that leaves the block to the others' next meeting. Blocks may nest."""
        yield


ALONE = Group()


def group_of(comm: object) -> Group:
    """Returns the group of an mpi4py communicator. Each of its processes must call this."""
    if comm is None or isinstance(comm, Group):
        return comm or ALONE
    # Whoever holds a communicator has imported this module. An import here would start MPI.
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        wanted = "an mpi4py communicator that holds this process, such as MPI.COMM_WORLD"
        raise InputError(f"comm must be {wanted}, not {comm!r}")
    from ortgrad.graphs.training.parallel.mpi import joined

    return joined(comm)
