"""Opens the arrays of an .npz file one by one. A large array stays on disk."""

import contextlib
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from ortgrad.graphs.runtime.arrays import native_array
from ortgrad.opset.core.errors import blame, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.array_files import (
    member_names,
    read_header,
    read_member,
    read_named,
    reading_archive,
)
from ortgrad.tools.data.rows import CHUNK_BYTES, DataFile, Rows, ScratchFile, is_small

# A zip member's own header ends with the lengths of its name and of its extra field.
_MEMBER_HEADER = struct.Struct("<26xHH")
_TRANSPOSED_BYTES = 8 * CHUNK_BYTES

# Each array is read only if its function is called, so an unused one may hold anything.
Archive = Mapping[str, Callable[[], Rows]]


@contextlib.contextmanager
def open_archive(path: Path, copies: int = 1) -> Iterator[Archive]:
    """Yields the arrays by name. The rows that are opened stay readable after the block.

    `copies` is the number of processes on this machine that read the file.
    """
    if not (os.path.isfile(path) and zipfile.is_zipfile(path)):  # noqa: PTH113 (never raises)
        yield {name: _constant(array) for name, array in read_named(path).items()}
        return
    with blame(str(path)), reading_archive():
        file = DataFile(path.open("rb"))
        archive = zipfile.ZipFile(file.file)
        members = member_names(archive)
    with archive:
        yield {
            name: _opener(path, file, archive, name, each, copies) for name, each in members.items()
        }


def _constant(array: Array) -> Callable[[], Rows]:
    return lambda: Rows.of(array)


def _opener(
    path: Path,
    file: DataFile,
    archive: zipfile.ZipFile,
    name: str,
    member: zipfile.ZipInfo,
    copies: int,
) -> Callable[[], Rows]:
    def rows() -> Rows:
        with blame(f"array {name!r}"), reading_archive(), archive.open(member) as stream:
            if is_small(member.file_size * copies):
                return Rows.of(read_member(stream))
            return _on_disk(path, file, member, stream)

    return rows


def _on_disk(path: Path, file: DataFile, member: zipfile.ZipInfo, stream: IO[bytes]) -> Rows:
    """Reads a stored array in its place, and a compressed one from an unpacked copy."""
    shape, by_columns, dtype = read_header(stream)
    start, stamp = stream.tell(), _stamp(file)
    fits = bool(shape) and start + math.prod(shape) * dtype.itemsize == member.file_size
    require(fits, f"it is truncated or damaged: its data does not fit its shape {list(shape)}")
    copy = None if member.compress_type == zipfile.ZIP_STORED else ScratchFile()
    # Even a stored array is read through once, because that compares its checksum.
    while data := stream.read(CHUNK_BYTES):
        if copy is not None:
            copy.append(data)
    if copy is None:
        header = os.pread(file.file.fileno(), _MEMBER_HEADER.size, member.header_offset)
        start += member.header_offset + len(header) + sum(_MEMBER_HEADER.unpack(header))
    source, start = (file, start) if copy is None else (copy, 0)
    if by_columns:
        source, start = _by_rows(source, start, shape, dtype), 0
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(rows: Array) -> Array:
        # Each run of consecutive rows takes one read.
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        places = ((start + int(run[0]) * row_bytes, (len(run), *shape[1:])) for run in runs)
        result = np.concatenate([source.read(*place, dtype) for place in places])
        require(source is not file or _stamp(file) == stamp, f"{path}: it changed while in use")
        return native_array(result)

    return Rows(shape, dtype if dtype.isnative else dtype.newbyteorder("="), read)


def _by_rows(source: DataFile, start: int, shape: tuple[int, ...], dtype: Any) -> ScratchFile:
    """Copies an array in Fortran order, as pandas gives it, so that each row is in one piece."""
    copy, columns = ScratchFile(), math.prod(shape[1:])
    step = _TRANSPOSED_BYTES // (columns * dtype.itemsize) or 1
    for first in range(0, shape[0], step):
        block = np.empty((columns, min(step, shape[0] - first)), dtype)
        for column, piece in enumerate(block):
            offset = start + (column * shape[0] + first) * dtype.itemsize
            piece[...] = source.read(offset, piece.shape, dtype)
        copy.append(block.reshape(*shape[:0:-1], -1).T.tobytes())
    return copy


def _stamp(file: DataFile) -> tuple[int, int]:
    status = os.fstat(file.file.fileno())
    return status.st_size, status.st_mtime_ns
