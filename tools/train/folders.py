"""Reads a folder that has one subfolder of pictures for each class."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.machine import usable_cpus
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.text import count, some
from ortgrad.tools.train.display import Display
from ortgrad.tools.train.pictures import PictureFormat, Size
from ortgrad.tools.train.sources import HELD_OUT, TRAINING, Source

# Only these formats are opened. Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_SAMPLE = 32
_USUAL_SIDE = 224


def folder_parts(folder: Path) -> tuple[Path, Path | None]:
    """Returns the folder of the training data, and that of the held-out data if there is one.

    The first is `folder` itself, unless that holds train/ and perhaps val/ in place of classes.
    """
    inner = {path.name.lower(): path for path in _entries(folder) if path.is_dir()}
    main, held_out = (
        next((inner[name] for name in names if name in inner), None)
        for names in (TRAINING, HELD_OUT)
    )
    # train/ must have subfolders, because a class of vehicles may be called "train" too.
    if main is None or not any(path.is_dir() for path in _entries(main)):
        return folder, None
    only_parts = set(inner) <= {*TRAINING, *HELD_OUT}
    return (main, held_out) if only_parts or held_out else (folder, None)


def typical_size(folder: Path) -> Size:
    """Returns the median size of a sample of the pictures.

    It is scaled down if it is larger than networks usually take.
    """
    files = list(_list_files(folder)[0])
    sizes = itertools.islice(_sizes(files[:: len(files) // _SAMPLE or 1] + files), 2 * _SAMPLE)
    median = np.median(list(sizes) or [(_USUAL_SIDE, _USUAL_SIDE)], axis=0)
    height, width = np.rint(median * min(1, _USUAL_SIDE / median.min()))
    return int(height), int(width)


def pictures_at_risk(folder: Path, outputs: Iterable[Path]) -> list[Path]:
    """Returns the folder's files if any output path now holds a picture, and otherwise none.

    An output may replace any other file in the folder, because only pictures are data.
    """
    return list(_list_files(folder)[0]) if any(_sizes(outputs)) else []


def read_folder(
    folder: Path, input_name: str, form: PictureFormat, threads: int | None, display: Display
) -> Source:
    """Decodes every picture once, into a temporary file, so no bad one can stop a run later."""
    files, loose = _list_files(folder)
    skipped = collections.defaultdict(list, {"outside any class's folder": loose} if loose else {})
    labels = []
    pool = concurrent.futures.ThreadPoolExecutor(threads or usable_cpus())
    try:
        with tempfile.TemporaryFile() as cache, display.task("Reading", len(files)) as advance:
            results = pool.map(functools.partial(_decode, form), files)
            for (path, label), result in zip(files.items(), results, strict=True):
                if isinstance(result, str):
                    skipped[result].append(path)
                else:
                    cache.write(result.tobytes())
                    labels.append(label)
                advance("")
            _report(folder, skipped, display)
            require(bool(labels), f"{folder}: it needs a subfolder of pictures for each class")
            cache.flush()
            pixels = np.memmap(
                cache, np.uint16, "r", shape=(len(labels), *form.size, form.channels)
            )
    except OSError as error:
        where = f"{tempfile.gettempdir()}: cannot keep the decoded pictures there"
        raise InputError(f"{where}: {error.strerror}; set TMPDIR to another folder") from error
    finally:
        pool.shutdown(cancel_futures=True)
    for name in sorted({path.name for path in _entries(folder) if path.is_dir()} - set(labels)):
        display.warn(f"{folder / name} holds no picture, so it is not a class")
    return Source(folder, {input_name: pixels}, np.array(labels))


def _entries(folder: Path) -> list[Path]:
    """Lists a folder in order, without the files that systems leave behind, such as .DS_Store."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot read it: {error.strerror}") from error
    return [path for path in paths if not path.name.startswith((".", "__MACOSX"))]


def _list_files(folder: Path) -> tuple[dict[Path, str], list[Path]]:
    """Returns the class of each file in a subfolder, and the files that lie outside any class."""
    entries = _entries(folder)
    files = {file: path.name for path in entries if path.is_dir() for file in _walk(path, ())}
    return files, [path for path in entries if not path.is_dir()]


def _walk(path: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the files under a path. It follows links, except those back to an ancestor."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in ancestors:
        for entry in _entries(path):
            yield from _walk(entry, (*ancestors, real))


@contextlib.contextmanager
def _upright(path: Path) -> Iterator[Image.Image]:
    """Opens a picture, and rotates it as its EXIF data says."""
    require(path.is_file(), "not a regular file")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except UnidentifiedImageError as error:
        raise InputError("not a picture of a known format") from error
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Pillow passes on whatever a decoder raises.
        raise InputError(getattr(error, "strerror", None) or "damaged or too large") from error


def _sizes(files: Iterable[Path]) -> Iterator[Size]:
    for path in files:
        with contextlib.suppress(InputError), _upright(path) as image:
            yield image.height, image.width


def _decode(form: PictureFormat, path: Path) -> Array | str:
    """Returns a picture's pixels, or the reason why it cannot be read."""
    try:
        with _upright(path) as image:
            return form.decoded(image)
    except InputError as error:
        return str(error)


def _report(folder: Path, skipped: Mapping[str, list[Path]], display: Display) -> None:
    for reason, paths in skipped.items():
        names = some([str(path.relative_to(folder)) for path in paths], 3)
        display.warn(f"{folder}: skipped {count(len(paths), 'file')} ({reason}): {names}")
