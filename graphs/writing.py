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

from ortgrad.opset.errors import InputError, require

# A file, and what the user knows it as: a flag, or a phrase such as "the model's weights".
Role = tuple[str, Path | None]

# The lock files that this process holds. Its own writes to the files behind them are welcome.
_held: set[Path] = set()


def real_path(path: Path) -> Path:
    """The file behind all links, which need not exist yet."""
    return Path(os.path.realpath(path))


def check_outputs(written: Iterable[Role], read: Iterable[Role]) -> None:
    """Each output must be writable, and be neither an input nor another output."""
    outputs = list(written)
    check_distinct(outputs, read)
    for _, path in outputs:
        if path is not None:
            with writing(path):
                tempfile.TemporaryFile(dir=_destination(path).parent).close()


def check_distinct(written: Iterable[Role], read: Iterable[Role]) -> None:
    """Files are compared by identity, so no link or spelling of a path hides one."""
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
    """Refuse other processes both this lock and any write to the file. A crash ends the lock."""
    name = _lock_file(path)
    lock = filelock.FileLock(name, blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"{path}: another run is using it") from None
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
    """Turn the system's errors into ours, which name the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from error


def _destination(path: Path) -> Path:
    """The file that writing to `path` replaces, unless it must not be replaced."""
    with contextlib.suppress(FileNotFoundError):
        # Renaming over a device or a pipe would remove it.
        require(stat.S_ISREG(path.stat().st_mode), f"{path}: cannot write it: not a regular file")
    lock_file = _lock_file(path)
    if lock_file not in _held and os.path.lexists(lock_file):
        with locked(path):  # This fails unless a crash left the lock file behind.
            pass
    return real_path(path)


def _lock_file(path: Path) -> Path:
    target = real_path(path)
    return target.parent / f".{target.name}.ortgrad-lock"


def _identity(path: Path) -> tuple[int, int] | Path:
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
        if draft.stat().st_gid != old.st_gid:  # Our group must not gain the rights of another.
            draft.chmod(stat.S_IMODE(old.st_mode) & (~stat.S_IRWXG | (old.st_mode & 0o7) << 3))
