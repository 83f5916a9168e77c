"""Decodes the pictures and masks of a folder once, into a temporary file.

So no bad file can stop a run later, a step decodes nothing, and the data need not fit in memory.
The processes of a run each decode a part of the files, and send the pixels to the others.
"""

import collections
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortgrad.graphs.training.parallel.agreement import agree, fingerprint
from ortgrad.graphs.training.parallel.group import Group
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.machine import usable_cpus
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.folders.decoding import open_upright, pixels_of
from ortgrad.tools.data.folders.mask_files import Entry, MaskFile, UnusableMask, read_mask
from ortgrad.tools.data.folders.mask_values import Census
from ortgrad.tools.data.masks import MaskFormat
from ortgrad.tools.data.pictures import FULL_RANGE, PictureFormat, Size, scaled
from ortgrad.tools.data.prefetch import prefetched
from ortgrad.tools.data.rows import ArrayCache, Rows
from ortgrad.tools.data.scale import white_of
from ortgrad.tools.data.sharing import READING, interleaved
from ortgrad.tools.data.source import Choices, Reporter
from ortgrad.tools.text import count, some


@dataclasses.dataclass(frozen=True)
class Picture:
    """Holds a decoded picture at the model's size. `size` is the one that it had."""

    path: Path
    pixels: Array
    size: Size
    has_extra_channel: bool
    mask: MaskFile | None = None

    def to_message(self) -> dict[str, Any]:
        return vars(self) | {"path": None, "mask": self.mask and vars(self.mask)}

    @classmethod
    def from_message(cls, path: Path, fields: Mapping[str, Any]) -> "Picture":
        if mask := fields["mask"]:
            mask = MaskFile(**mask | {"entries": tuple(map(tuple, mask["entries"]))})
        return cls(**{**fields, "path": path, "size": tuple(fields["size"]), "mask": mask})


@dataclasses.dataclass(frozen=True)
class Loader:
    form: PictureFormat
    choices: Choices
    threads: int | None
    reporter: Reporter
    group: Group

    @contextlib.contextmanager
    def decoded(
        self, folder: Path | None, files: Sequence[Path], masks: Mapping[Path, Path] | None = None
    ) -> Iterator[Iterator[Picture]]:
        """Yields an iterator of the pictures that can be read. At its end it warns of the rest."""
        skipped = collections.defaultdict[str, list[Path]](list)
        group, item_bytes = self.group, 4 * math.prod(self.form.size) * self.form.channels
        if group.size > 1:
            names = b"\0".join(bytes(path.relative_to(folder or "")) for path in files)
            found = f"{count(len(files), 'file')} with names of {fingerprint(names)}"
            agree(group, READING, {"the files of their data": found})

        def decode(path: Path) -> dict[str, Any]:
            culprit, old = path, self.choices.first_edition
            try:
                upright, mask = open_upright(path, old), None
                pixels = pixels_of(upright.image, self.form, old)
                if masks is not None:
                    mask = read_mask(culprit := masks[path], upright, self.form.size)
            except UnusableMask:
                raise
            except InputError as error:
                return {"skipped": str(error), "for_its_mask": culprit != path}
            return Picture(path, pixels, upright.size, upright.has_extra_channel, mask).to_message()

        def pictures(advance: Callable[[str], None]) -> Iterator[Picture]:
            results = interleaved(own, len(files), item_bytes, group)
            for path, result in zip(files, results, strict=True):
                if "skipped" in result:
                    culprit = masks[path] if masks and result["for_its_mask"] else path
                    skipped[result["skipped"]].append(culprit)
                else:
                    yield Picture.from_message(path, result)
                advance("")
            for reason, paths in skipped.items():
                report_skipped(folder, reason, paths, self.reporter)

        with (
            warnings.catch_warnings(),
            self.reporter.task("Reading", len(files)) as advance,
            contextlib.ExitStack() as stack,
        ):
            # Pillow warns of bad EXIF data without naming the file, and the pixels are good.
            warnings.filterwarnings("ignore", module=r"PIL\.")
            share, threads = files[group.rank :: group.size], self.threads or usable_cpus()
            own = stack.enter_context(prefetched(decode, share, threads))
            yield pictures(advance)

    def pictures(self, folder: Path, files: Sequence[Path]) -> tuple[list[Path], Rows | None]:
        """Returns the files that could be read, and their pictures if there are any."""
        cache = _PictureCache(self.form, self.group)
        with self.decoded(folder, files) as pictures:
            for picture in pictures:
                cache.add(picture)
        return cache.files, cache.rows(folder) if cache.files else None

    def pairs(
        self, folder: Path, masks: Mapping[Path, Path], known: MaskFormat | None
    ) -> tuple[list[Path], Rows, Rows, MaskFormat]:
        """Returns the files that could be read, their pictures, their labels and the masks' format.

        `masks` has the mask of each picture. The format is `known` if earlier data has decided it.
        """
        cache, census = _PictureCache(self.form, self.group), Census(folder)
        planes = ArrayCache(self.form.size, self.group)
        shared: dict[Entry, int] = {}
        entries: list[Array] = []  # For each mask, the number in `shared` of each of its entries.
        with self.decoded(folder, list(masks), masks) as pictures:
            for picture in pictures:
                assert picture.mask is not None
                cache.add(picture)
                planes.append(picture.mask.places)
                census.add(masks[picture.path], picture.mask)
                numbers = [shared.setdefault(each, len(shared)) for each in picture.mask.entries]
                entries.append(np.array(numbers, np.int32))
        require(bool(cache.files), f"{folder}: none of its pictures and masks can be read")
        form = known or census.decide(self.choices.ignore_index)
        classes = census.classes(form)
        table = np.array([classes[entry] for entry in shared], np.int32)
        labels = Rows.stacking(len(planes), lambda row: table[entries[row]].take(planes[row]))
        return cache.files, cache.rows(folder), labels, form


class _PictureCache:
    def __init__(self, form: PictureFormat, group: Group) -> None:
        self.files: list[Path] = []
        self._cache = ArrayCache((*form.size, form.channels), group)
        self._lacks_a_channel = form.channels % 2 == 0
        self._first_of_type: dict[np.dtype[Any], Path] = {}
        self._off_scale: Path | None = None

    def add(self, picture: Picture) -> None:
        pixels = picture.pixels
        self.files.append(picture.path)
        self._cache.append(pixels)
        self._lacks_a_channel &= not picture.has_extra_channel
        self._first_of_type.setdefault(pixels.dtype, picture.path)
        if pixels.dtype not in FULL_RANGE and white_of(pixels.min(), pixels.max()) != 1:
            self._off_scale = picture.path

    def rows(self, folder: Path) -> Rows:
        """Returns the pictures in the widest type that any of them has."""
        lacks = "its pictures are grey or RGB, but the model takes one more channel"
        require(not self._lacks_a_channel, f"{folder}: {lacks}; save that as their alpha channel")
        types = sorted(self._first_of_type, key=lambda dtype: dtype.itemsize)
        if self._off_scale is not None and len(types) > 1:
            other = f"{self._first_of_type[types[0]]} is scaled from 0 to 1"
            raise InputError(f"{self._off_scale}: its values lie outside 0 to 1, but {other}")

        def read(row: int) -> Array:
            pixels = self._cache[row]
            if pixels.dtype == types[-1]:
                return pixels
            return pixels * np.uint16(257) if types[-1] == np.uint16 else scaled(pixels)

        return Rows.stacking(len(self.files), read)


def report_skipped(
    folder: Path | None, reason: str, paths: Sequence[Path], reporter: Reporter
) -> None:
    if paths:
        names = some([str(path.relative_to(folder) if folder else path) for path in paths], 3)
        where = "" if folder is None else f"{folder}: "
        reporter.warn(f"{where}skipped {count(len(paths), 'file')} ({reason}): {names}")
