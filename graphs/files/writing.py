"""Writes files so that nothing is lost. Every command and the trainer go through here.

`check_outputs` refuses, before any work, an output that would replace something that is needed.
`staged` then replaces each file in one step, and `locked` claims one for the length of a run.
"""

import contextlib
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock

from ortgrad.opset.core.errors import InputError, require

# A role pairs a file with what the user knows it as: a flag, or a phrase such as "the model's
# weights".
Role = tuple[str, Path | None]

_OUTPUT_STREAMS = (1, 2)  # The descriptors of standard output and standard error.

# These are the lock files that this process holds. It may still write the files that they guard.
_held: set[Path] = set()


class FileInUse(InputError):
    """Another process has locked the file."""


def real_path(path: Path) -> Path:
    """Returns the path with all links resolved. The file need not exist yet."""
    return Path(os.path.realpath(path))


def check_outputs(written: Iterable[Role], read: Iterable[Role]) -> None:
    """Refuses an output that cannot be written, or that is also an input or another output."""
    outputs = list(written)
    check_distinct(outputs, read)
    for _, path in outputs:
        if path is not None:
            with writing(path):
                tempfile.TemporaryFile(dir=_destination(path).parent).close()


def check_distinct(written: Iterable[Role], read: Iterable[Role]) -> None:
    """Refuses an output that is the same file as an input or as another output.

    Files are compared by identity, so no link or other spelling of a path hides a clash.
    """
    taken = {_identity(path): role for role, path in read if path is not None}
    for role, path in written:
        if path is not None:
            identity = _identity(path)
            require(identity not in taken, f"{path}: {role} would overwrite {taken.get(identity)}")
            taken[identity] = role


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a draft that replaces the file behind `path` only once it is complete.

    The draft lies in a folder that only its owner can enter, and then takes the old file's mode.
    """
    with writing(path):
        target = _destination(path)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".ortgrad-") as folder:
            draft = Path(folder, target.name)
            yield draft
            publish(draft, target, like=target)


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")


def publish(draft: Path, target: Path, *, like: Path) -> None:
    """Move a finished draft into place, with the permissions of the file `like` if that exists."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    if like.exists():
        _copy_permissions(like, draft)
    draft.replace(target)


def keep_copy(path: Path, *, avoid: Collection[Path] = ()) -> Path:
    """Copy a file to the first free name of PATH.1, PATH.2 and so on, and return that."""
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    reserved = set(map(real_path, avoid))
    copy = next(n for n in names if not os.path.lexists(n) and real_path(n) not in reserved)
    with staged(copy) as draft:
        shutil.copyfile(path, draft)
        _copy_permissions(path, draft)
    return copy


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks a file, so that other ortgrad processes can neither lock nor write it.

    The lock ends with the process, so a crash does not leave the file locked.
    """
    name = _lock_file(path)
    lock = filelock.FileLock(name, blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileInUse(f"{path}: another run is using it") from None
    _held.add(name)
    try:
        yield
    finally:
        _held.discard(name)
        # filelock rejects a lock on a deleted file, so this is safe while we still hold it.
        with contextlib.suppress(OSError):
            name.unlink()
        lock.release()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into an InputError that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error


def _destination(path: Path) -> Path:
    """Returns the file that writing to `path` replaces. A special or locked file is refused."""
    with contextlib.suppress(FileNotFoundError):
        # Renaming over a device or a pipe would remove it.
        require(stat.S_ISREG(path.stat().st_mode), f"{path}: cannot write it: not a regular file")
    # /dev/stdout leads to the file behind `>> log`, whose earlier and later lines would be lost.
    for stream in _OUTPUT_STREAMS:
        with contextlib.suppress(OSError):
            printed_to = os.path.samestat(path.stat(), os.fstat(stream))
            require(not printed_to, f"{path}: cannot write it: this process prints to it")
    lock_file = _lock_file(path)
    if lock_file not in _held and os.path.lexists(lock_file):
        with locked(path):  # This fails unless a crash left the lock file behind.
            pass
    return real_path(path)


def _lock_file(path: Path) -> Path:
    target = real_path(path)
    return target.parent / f".{target.name}.ortgrad-lock"


def _identity(path: Path) -> tuple[int, int] | Path:
    """Returns the file's device and inode, or its resolved path if it does not exist."""
    real = real_path(path)
    try:
        status = real.stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino


def _copy_permissions(source: Path, draft: Path) -> None:
    """Copies the mode, any access control list, and the owner and group where that is allowed."""
    old = source.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(draft, owner, group)
    # File systems without modes, such as FAT, refuse to set one.
    with contextlib.suppress(PermissionError):
        shutil.copystat(source, draft)
        os.utime(draft)
        # The group could not be kept, so the new group gets no more rights than everyone had.
        if draft.stat().st_gid != old.st_gid:
            draft.chmod(stat.S_IMODE(old.st_mode) & (~stat.S_IRWXG | (old.st_mode & 0o7) << 3))
