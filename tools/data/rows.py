"""Gives the rows of an array on demand, so that data need not fit in memory."""

import contextlib
import dataclasses
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from ortgrad.graphs.training.parallel.group import ALONE, Group
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.memory import machine_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.sharing import machine_file

CHUNK_BYTES = 2**23  # A pass over a whole array reads this much at a time.

_SHARE_OF_MEMORY = 16


@dataclasses.dataclass(frozen=True)
class Rows:
    """Stands for an array whose first axis counts examples.

    `read` returns the rows with the given numbers, and may be called from several threads.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Array], Array]

    @classmethod
    def of(cls, array: Array) -> "Rows":
        return cls(array.shape, array.dtype, np.atleast_1d(array).__getitem__)

    @classmethod
    def stacking(cls, count: int, read_one: Callable[[int], Array]) -> "Rows":
        """Returns rows that are read one by one. All must have the shape and type of the first."""
        first = read_one(0)
        shape = (count, *first.shape)
        return cls(shape, first.dtype, lambda rows: np.stack(list(map(read_one, rows.tolist()))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def map(self, convert: Callable[[Array], Array]) -> "Rows":
        """Returns rows that pass through `convert` as they are read. It treats each by itself."""
        first = convert(self.read(np.arange(1)))
        shape = (len(self), *first.shape[1:])
        return Rows(shape, first.dtype, lambda rows: convert(self.read(rows)))

    def chunks(self) -> Iterator[Array]:
        """Yields all the rows in order, a few megabytes at a time."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = CHUNK_BYTES // max(row_bytes, 1) or 1
        for start in range(0, len(self), step):
            yield self.read(np.arange(start, min(start + step, len(self))))

    def whole(self) -> Array:
        return self.read(np.arange(len(self)))

    def span(self) -> tuple[float, float]:
        """Returns the least and the greatest value. Both are NaN if any value is."""
        with np.errstate(invalid="ignore"):
            ends = np.array([(float(each.min()), float(each.max())) for each in self.chunks()])
        return float(ends.min()), float(ends.max())


def is_small(size_in_bytes: int) -> bool:
    """Returns whether an array is kept in memory, most of which is left for the model."""
    return size_in_bytes <= machine_memory() // _SHARE_OF_MEMORY


class DataFile:
    """Reads arrays from any place in an open file, and closes it once nothing refers to it.

    It does not map the file, because a mapping counts against `ulimit -v`, and kills the process
    if the file is cut short.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        weakref.finalize(self, file.close)

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        try:
            data = os.pread(self.file.fileno(), size, offset)
        except OSError as error:
            raise InputError(f"cannot read the data: {error.strerror}") from error
        require(len(data) == size, "the data's file was cut short while it was in use")
        return np.frombuffer(data, dtype).reshape(shape)


class ScratchFile(DataFile):
    """Keeps arrays in a temporary file, which has no name and so ends with the process.

    The processes of a `group` append the same data, and a machine stores it once. So they must meet
    before they read it.
    """

    def __init__(self, group: Group = ALONE) -> None:
        with _blaming_the_temporary_folder():
            file, self._fills = machine_file(group)
        super().__init__(file)
        self._size = 0

    def append(self, data: bytes) -> int:
        """Writes the data at the end, and returns its offset."""
        offset, rest = self._size, memoryview(data)
        with _blaming_the_temporary_folder():
            while rest and self._fills:
                rest = rest[self.file.write(rest) :]
        self._size += len(data)
        return offset


class ArrayCache:
    """Keeps a list of arrays of one shape in a temporary file. Each has its own type."""

    def __init__(self, shape: tuple[int, ...], group: Group) -> None:
        self._shape, self._file = shape, ScratchFile(group)
        self._places: list[tuple[int, np.dtype[Any]]] = []

    def __len__(self) -> int:
        return len(self._places)

    def append(self, array: Array) -> None:
        self._places.append((self._file.append(array.tobytes()), array.dtype))

    def __getitem__(self, index: int) -> Array:
        offset, dtype = self._places[index]
        return self._file.read(offset, self._shape, dtype)


@contextlib.contextmanager
def _blaming_the_temporary_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"{tempfile.gettempdir()}: cannot keep the unpacked data there"
        raise InputError(f"{where}: {error.strerror}; set TMPDIR to another folder") from error
