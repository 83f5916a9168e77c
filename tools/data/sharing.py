"""Shares the reading of a data set out among the processes of a run."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from ortgrad.graphs.training.parallel.group import Group

READING = "reading the data"

# The processes swap results in rounds. A long round evens out their speeds, and costs memory.
_LONGEST_ROUND, _ROUND_BYTES = 32, 2**26


def interleaved(own: Iterator[Any], count: int, item_bytes: int, group: Group) -> Iterator[Any]:
    """Yields `count` results in order, of which this process makes every `group.size`-th.

    It ends only when all processes have dealt with all the results.
    """
    length = min(max(_ROUND_BYTES // (item_bytes * group.size), 1), _LONGEST_ROUND)
    length = length if group.size > 1 else 1
    for start in range(0, count, length * group.size):
        parts = group.meet(READING, list(itertools.islice(own, length)))
        for place in range(min(length * group.size, count - start)):
            yield parts[place % group.size][place // group.size]
    group.meet(READING)


def machine_file(group: Group) -> tuple[IO[bytes], bool]:
    """Opens a nameless temporary file that the processes of one machine have in common.

    It also returns whether this process must fill the file. One that cannot reach the file of the
    machine's first process, as from a container of its own, keeps and fills its own.
    """
    if group.size == 1:
        return tempfile.TemporaryFile(buffering=0), True
    descriptor, name = tempfile.mkstemp(prefix="ortgrad-")
    file = os.fdopen(descriptor, "r+b", buffering=0)
    try:
        common, fills = group.meet(READING, name)[group.machine[0]], True
        if common != name:
            with contextlib.suppress(OSError):
                own, file, fills = file, open(common, "rb", buffering=0), False  # noqa: PTH123, SIM115
                own.close()
        group.meet(READING)
    finally:
        os.unlink(name)  # noqa: PTH108
    return file, fills
