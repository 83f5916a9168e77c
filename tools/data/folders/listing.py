"""Lists the files of a folder, in an order that is the same on every system."""

from collections.abc import Iterator
from pathlib import Path

from ortgrad.opset.core.errors import InputError
from ortgrad.tools.data.names import composed

_SUFFIXES = "jpg jpeg jpe jfif png webp avif tif tiff bmp gif ppm pgm pbm pnm jp2 j2k"
_PICTURE_SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_LITTER = frozenset({"thumbs.db", "desktop.ini", "@eadir"})


def entries(folder: Path) -> list[Path]:
    """Lists a folder, without the files that systems leave behind, such as .DS_Store."""
    try:
        paths = sorted(folder.iterdir(), key=lambda path: (composed(path.name), path.name))
    except OSError as error:
        raise InputError(f"{folder}: cannot read it: {error.strerror}") from error
    shown = (path for path in paths if not path.name.startswith((".", "__MACOSX")))
    return [path for path in shown if path.name.lower() not in _LITTER]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def walk(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files under a path. It follows links, except those back to an ancestor."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in ancestors:
        for entry in entries(path):
            yield from walk(entry, (*ancestors, real))


def named_like_a_picture(path: Path) -> bool:
    """Judges by the suffix, which is enough to tell a layout. Reading goes by the content."""
    return path.suffix.lower() in _PICTURE_SUFFIXES


def read_lines(path: Path) -> list[str]:
    """Returns the lines of a text file that are not blank."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path}: it is not UTF-8 text; save it as that") from error
    if "\0" in text:
        raise InputError(f"{path}: it is not UTF-8 text; save it as that")
    return [composed(line.strip()) for line in text.splitlines() if line.strip()]
