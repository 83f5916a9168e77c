"""Gives the first process's checkpoint to the others, whose machines need not share its disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortgrad.graphs.files.writing import writing
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.opset.core.errors import InputError

_OCCASION = "loading a checkpoint"
_CHUNK = 2**24


@contextlib.contextmanager
def everywhere(path: Path, group: Group, *, trusts_own: bool) -> Iterator[Path]:
    """Yields the path, or a temporary copy of the first process's file.

    A process that `trusts_own` file gets a copy only if it has none.
    """
    has = (group.is_first or trusts_own) and os.path.isfile(path)  # noqa: PTH113 (never raises)
    first_has, *others_have = group.meet(_OCCASION, has)
    if not first_has or all(others_have):
        yield path
        return
    chunks = _chunks(path) if group.is_first else iter(())
    with contextlib.ExitStack() as stack:
        with writing(Path(tempfile.gettempdir())):
            copy = None if has else stack.enter_context(tempfile.NamedTemporaryFile())
            while len(chunk := group.meet(_OCCASION, np.frombuffer(next(chunks, b""), "u1"))[0]):
                if copy is not None:
                    copy.write(chunk)
                    copy.flush()
        yield path if copy is None else Path(copy.name)


def _chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield chunk
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from error
