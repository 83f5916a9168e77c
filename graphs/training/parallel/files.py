"""Gives the first process's checkpoint to the others, whose machines need not share its disk."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortgrad.graphs.files.writing import writing
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.machine import PROCESS

_OCCASION = "loading a checkpoint"
_CHUNK, _TAIL = 2**24, 64


@contextlib.contextmanager
def everywhere(path: Path, group: Group, *, trusts_own: bool) -> Iterator[Path]:
    """Yields the path, or a temporary copy of the first process's file.

    A process gets a copy if it has no file. Without `trusts_own`, so does one whose file differs.
    """
    marks = group.meet(_OCCASION, _mark(path) if group.size > 1 else None)
    have = [mark == marks[0] or (trusts_own and mark is not None) for mark in marks]
    if marks[0] is None or all(have):
        yield path
        return
    chunks = _chunks(path) if group.is_first else iter(())
    with contextlib.ExitStack() as stack:
        with writing(Path(tempfile.gettempdir())):
            copy = None if have[group.rank] else stack.enter_context(tempfile.TemporaryFile())
            while len(chunk := group.meet(_OCCASION, np.frombuffer(next(chunks, b""), "u1"))[0]):
                if copy is not None:
                    copy.write(chunk)
                    copy.flush()
        # The copy has no name in any folder, so a process that is killed leaves nothing behind.
        yield path if copy is None else PROCESS / "fd" / str(copy.fileno())


def _mark(path: Path) -> str | None:
    """Returns a file's length and its end, where a checkpoint has its checksum, if it is there."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.seek(max(path.stat().st_size - _TAIL, 0))
                return f"{start} {file.read().hex()}"
    return None


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from error
