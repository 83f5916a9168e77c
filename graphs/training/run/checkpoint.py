"""The checkpoint file: a JSON header, ONNX graphs and raw float32 arrays, under one checksum.

    8 bytes   magic
    4 bytes   format version
    8 bytes   length of the whole file
    8 bytes   length of the header
    header    UTF-8 JSON: {"fields": ..., "graphs": {name: bytes}, "arrays": {name: shape}}
    graphs, then arrays, in the header's order
    4 bytes   CRC-32 of everything before

All numbers are little-endian. Arrays pass through memory one at a time.
"""

import contextlib
import itertools
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ortgrad.graphs.files.writing import staged
from ortgrad.graphs.training.run.buffers import Buffers
from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array

VERSION = 2

_MAGIC = b"\x89ORTGRAD"
_PREAMBLE = struct.Struct("<8sIQQ")
_CHECKSUM = struct.Struct("<I")
_FLOAT = np.dtype("<f4")
_CHUNK = 2**20


def write_checkpoint(
    path: Path, fields: Mapping[str, Any], graphs: Mapping[str, bytes], buffers: Buffers
) -> None:
    index = {
        "fields": fields,
        "graphs": {name: len(graph) for name, graph in graphs.items()},
        "arrays": {name: buffer.shape for name, buffer in buffers.items()},
    }
    header = json.dumps(index).encode()
    arrays = sum(_FLOAT.itemsize * math.prod(buffer.shape) for buffer in buffers.values())
    length = _PREAMBLE.size + len(header) + sum(map(len, graphs.values())) + arrays + _CHECKSUM.size
    parts: Iterator[bytes | memoryview] = itertools.chain(
        [_PREAMBLE.pack(_MAGIC, VERSION, length, len(header)), header, *graphs.values()],
        (np.asarray(buffer.read(), _FLOAT).ravel().data for buffer in buffers.values()),
    )
    with staged(path) as draft, draft.open("wb") as file:
        checksum = 0
        for part in parts:
            file.write(part)
            checksum = zlib.crc32(part, checksum)
        file.write(_CHECKSUM.pack(checksum))


class Checkpoint:
    """An open file that has passed its checks."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        header_length = _verify(file)
        file.seek(_PREAMBLE.size)
        index = json.loads(file.read(header_length))
        self.shapes = {name: tuple(shape) for name, shape in index["arrays"].items()}
        sizes = [_FLOAT.itemsize * math.prod(shape) for shape in self.shapes.values()]
        parts = [*index["graphs"].values(), *sizes]
        left = os.fstat(file.fileno()).st_size - file.tell() - _CHECKSUM.size
        fits = min(parts, default=0) >= 0 and sum(parts) == left
        require(fits, "the checkpoint is malformed: its header does not describe its contents")
        self.fields: dict[str, Any] = index["fields"]
        self.graphs = {name: file.read(length) for name, length in index["graphs"].items()}
        starts = itertools.accumulate(sizes, initial=file.tell())
        self._starts = dict(zip(self.shapes, starts, strict=False))

    def array(self, name: str) -> Array:
        self._file.seek(self._starts[name])
        data = self._file.read(_FLOAT.itemsize * math.prod(self.shapes[name]))
        return np.frombuffer(data, _FLOAT).reshape(self.shapes[name])


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    with blame(str(path)):
        try:
            with path.open("rb") as file:
                yield Checkpoint(file)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}") from error
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"the checkpoint is malformed: {error!r}") from error


def is_checkpoint(path: Path) -> bool:
    """Whether the file starts as one does."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def _verify(file: BinaryIO) -> int:
    """Returns the header's length."""
    preamble, size = file.read(_PREAMBLE.size), os.fstat(file.fileno()).st_size
    require(preamble.startswith(_MAGIC), "this is not an ortgrad checkpoint")
    require(len(preamble) == _PREAMBLE.size, "the checkpoint is truncated")
    _, version, length, header_length = _PREAMBLE.unpack(preamble)
    newer = f"the checkpoint has version {version}, and this ortgrad reads version {VERSION}"
    require(version <= VERSION, f"{newer}; upgrade ortgrad")
    require(size >= length, f"the checkpoint is truncated: it has {size} of its {length} bytes")

    checksum, end = zlib.crc32(preamble), size - _CHECKSUM.size
    for start in range(_PREAMBLE.size, end, _CHUNK):
        checksum = zlib.crc32(file.read(min(_CHUNK, end - start)), checksum)
    intact = file.read() == _CHECKSUM.pack(checksum)
    require(intact, "the checkpoint is corrupt: its checksum does not match")
    return int(header_length)
