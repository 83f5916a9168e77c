"""Carries a group's meetings and sums over MPI. This is the only module that imports mpi4py."""

import atexit
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from ortgrad.graphs.training.parallel import messages
from ortgrad.graphs.training.parallel.group import ALONE, Group
from ortgrad.opset.core.errors import InputError, OrtGradError
from ortgrad.opset.core.machine import shared_threads
from ortgrad.opset.core.numerics import Array
from ortgrad.opset.core.signals import signals_deferred

# A sum travels in messages of this size, which keep a network busy and still fit a cache. With
# many processes they shrink, so that one piece from each fits the buffer.
MESSAGE_BYTES, BUFFER_BYTES = 2**21, 2**26

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_ENDED = -1  # A process that exits gives this as the length of its message.
# A process that has waited this long sleeps between polls, and so leaves its core to the others.
_PATIENCE, _NAP = 2e-3, 2e-4

_KEY = MPI.Comm.Create_keyval()
_groups: list["MpiGroup"] = []


class MpiGroup(Group):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm.Dup()  # The caller's own messages then cannot be confused with ours.
        self.rank, self.size = comm.rank, comm.size
        self._buffer = np.empty(min(MESSAGE_BYTES * self.size, BUFFER_BYTES), np.uint8)
        self._lengths = np.zeros(self.size, np.int64)
        self._ended: int | None = None  # The rank of a process that has exited.
        self._all_know = False  # Whether the exception that is under way has reached the others.

        local = self._comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        self.machine = local.group.Translate_ranks(None, self._comm.group)
        local.Free()
        masks = self.meet("joining", sorted(os.sched_getaffinity(0)))
        self.threads = shared_threads([masks[rank] for rank in self.machine])

    @contextlib.contextmanager
    def meeting(self, occasion: str, value: Any = None) -> Iterator[list[Any]]:
        with signals_deferred(_SIGNALS):
            self._all_know = False
            notes = self._exchange([occasion, value])
            if (error := self._trouble(notes)) is not None:
                self._all_know = True
                raise error
            yield [value for _, value in notes]

    def add_up(self, array: Array) -> None:
        """Sums by a reduce-scatter and an all-gather, which move as few bytes as a ring does.

        Each element is added up by one process, in the order of the ranks. MPI's own all-reduce
        chooses its order by the library and the placement, so a resumed run could get other bits.
        """
        buffer = self._buffer[: len(self._buffer) // array.itemsize * array.itemsize]
        buffer, size = buffer.view(array.dtype), self.size
        step, whole = len(buffer) // size * size, len(array) // size * size
        for start in range(0, whole, step):
            self._add_up_evenly(array[start : min(start + step, whole)], buffer)
        if rest := len(array) - whole:
            padded = np.pad(array[whole:], (0, size - rest))
            self._add_up_evenly(padded, buffer)
            array[whole:] = padded[:rest]

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        self._all_know = False
        try:
            yield
        except BaseException as error:
            with signals_deferred(_SIGNALS):
                if not self._all_know:
                    self._exchange([None, messages.described(error)])
                    self._all_know = True
            raise

    def leave(self) -> MPI.Request:
        """Starts to tell the others, at their next meeting, that this process is ending."""
        return self._announce(_ENDED) if self._ended is None else MPI.REQUEST_NULL

    def _add_up_evenly(self, part: Array, buffer: Array) -> None:
        pieces, received = part.reshape(self.size, -1), buffer[: len(part)].reshape(self.size, -1)
        _wait(self._comm.Ialltoall(pieces, received), naps=False)
        with np.errstate(all="ignore"):  # The update notices a sum that is not finite.
            own = np.add(received[0], received[1], out=pieces[self.rank])
            for piece in received[2:]:
                own += piece
        _wait(self._comm.Iallgather(MPI.IN_PLACE, pieces), naps=False)

    def _exchange(self, note: Any) -> list[Any]:
        """Returns the note of each process, or none if a process has ended."""
        data = messages.encode(note)
        if self._ended is None:
            _wait(self._announce(len(data)))
            self._ended = next(iter(np.flatnonzero(self._lengths == _ENDED).tolist()), None)
        if self._ended is not None:
            return []
        self.meetings += 1
        joined = np.empty(self._lengths.sum(), np.uint8)
        _wait(self._comm.Iallgatherv(data, (joined, self._lengths.tolist())), naps=False)
        parts = np.split(joined, self._lengths.cumsum()[:-1])
        return [messages.decode(part.tobytes()) for part in parts]

    def _announce(self, length: int) -> MPI.Request:
        self._lengths[self.rank] = length
        return self._comm.Iallgather(MPI.IN_PLACE, self._lengths)

    def _trouble(self, notes: list[Any]) -> BaseException | None:
        if self._ended is not None:
            return OrtGradError(f"process {self._ended} has ended, so the others cannot go on")
        for rank, (occasion, failure) in enumerate(notes):
            if occasion is None:
                return messages.raised_for(rank, *failure)
        for rank, (occasion, _) in enumerate(notes):
            if occasion != notes[0][0]:
                apart = f"process 0 is {notes[0][0]}, but process {rank} is {occasion}"
                return InputError(f"{apart}; all processes must make the same calls")
        return None


def joined(comm: MPI.Intracomm) -> Group:
    """Returns the one group of a communicator, so that all its trainers share their meetings."""
    if comm.size == 1:
        return ALONE
    group = comm.Get_attr(_KEY)
    if not isinstance(group, MpiGroup):
        with signals_deferred(_SIGNALS):  # Until it is listed, a group is not told of our exit.
            group = MpiGroup(comm)
            comm.Set_attr(_KEY, group)
            _groups.append(group)
    return group


def world() -> Group:
    return joined(MPI.COMM_WORLD)


def _wait(request: MPI.Request, *, naps: bool = True) -> None:
    """Waits without holding a core, as MPI's own wait would. A transfer needs constant polling."""
    began = time.monotonic()
    while not request.Test():
        if naps and time.monotonic() - began > _PATIENCE:
            time.sleep(_NAP)
        else:
            os.sched_yield()


def _leave(*_: object) -> None:
    """Ends the wait of the others, if this process stops early or on an error of its own."""
    requests = [group.leave() for group in _groups]
    _groups.clear()
    for request in requests:
        _wait(request)


def _leave_at_every_ending() -> None:
    """Has `_leave` called on exit and by `MPI.Finalize`, unless the job is about to be aborted."""
    atexit.register(_leave)
    # MPI deletes the attributes of COMM_SELF before it finalizes anything else.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_leave), None)

    # `python -m mpi4py` calls this if the script fails, and gives no other sign of that. The others
    # may be in an MPI call of the script's own, so waiting for them would hold up the abort.
    if set_status := vars(MPI).get("_set_abort_status"):

        def abort_on_exit(status: int) -> None:
            _groups.clear()
            set_status(status)

        vars(MPI)["_set_abort_status"] = abort_on_exit


_leave_at_every_ending()
