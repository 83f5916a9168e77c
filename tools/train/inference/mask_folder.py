"""Writes the masks that `ortgrad predict` makes, under names that replace no file."""

import collections
import contextlib
import functools
import itertools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ortgrad.graphs.files.writing import check_distinct, staged, writing
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.masks import MaskFormat, shades_of
from ortgrad.tools.data.pictures import Size
from ortgrad.tools.report.scores.gallery import class_colour

DEFAULT = "predicted"
_MOST_IN_PALETTE = 256


class MaskFolder:
    """Gives each of the `files` a place of its own in a folder, which is made on first use.

    The places mirror the folders that the files lie in. Without a `folder`, a new one is made.
    `report` is a file that the command writes later.
    """

    def __init__(
        self,
        folder: Path | None,
        files: Sequence[Path],
        form: MaskFormat | None,
        report: Path | None,
    ) -> None:
        self._given, self._files, self._form, self._report = folder, files, form, report
        self.written = 0

    @functools.cached_property
    def path(self) -> Path:
        if self._given is None:
            names = (Path(f"{DEFAULT}-{n}" if n > 1 else DEFAULT) for n in itertools.count(1))
            folder = next(n for n in names if not os.path.lexists(n) and n != self._report)
        else:
            folder = self._given
            for stem, suffix in itertools.product(self._stems.values(), (".png", ".npy")):
                self._require_free(folder / f"{stem}{suffix}")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=self._given is not None)
        return folder

    def write_mask(
        self,
        file: Path,
        row: int | None,
        probabilities: Array,
        size: Size,
        label: int | None = None,
    ) -> Path:
        """Writes the likeliest class of each pixel, for [C, H, W] probabilities.

        The mask of one `label` out of several goes into a subfolder of that number.
        """
        form, classes = self._form, len(probabilities)
        if form is None or label is not None or len(form.values) < classes:
            form = _viewable(classes)
        image = form.image(likeliest(probabilities, size))
        path = self._place(file, row, ".png", "" if label is None else str(label))
        with self._new(path) as draft:
            image.save(draft, "PNG")
        return path

    def write_array(self, file: Path, row: int | None, array: Array) -> Path:
        path = self._place(file, row, ".npy")
        with self._new(path) as draft:
            np.save(draft, array)
        return path

    @functools.cached_property
    def _stems(self) -> dict[Path, Path]:
        """Names the files without their suffixes, except for those that only a suffix tells apart.

        Names that differ only in case count as equal, because many file systems take them so.
        """
        places = [Path(os.path.abspath(file)) for file in self._files]  # noqa: PTH100 (keeps links)
        root = os.path.commonpath([place.parent for place in places])
        names = [place.relative_to(root) for place in places]
        rivals = collections.Counter(_folded(name.with_suffix("")) for name in names)
        stems, taken = {}, set[str]()
        for file, name in zip(self._files, names, strict=True):
            stem = name if rivals[_folded(name.with_suffix(""))] > 1 else name.with_suffix("")
            numbered = (Path(f"{stem}-{n}") if n > 1 else stem for n in itertools.count(1))
            stems[file] = next(each for each in numbered if _folded(each) not in taken)
            taken.add(_folded(stems[file]))
        return stems

    def _place(self, file: Path, row: int | None, suffix: str, subfolder: str = "") -> Path:
        return (
            self.path / subfolder / f"{self._stems[file]}{'' if row is None else f'-{row}'}{suffix}"
        )

    @contextlib.contextmanager
    def _new(self, path: Path) -> Iterator[Path]:
        self._require_free(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as draft:
            yield draft
        self.written += 1

    def _require_free(self, path: Path) -> None:
        require(
            not os.path.lexists(path), f"{path} exists, and is never replaced; choose another -o"
        )
        check_distinct([("--json", self._report)], [("a mask", path)])


def likeliest(probabilities: Array, size: Size) -> Array:
    """Returns each pixel's likeliest class, after [C, H, W] probabilities are resized to `size`.

    Resizing the probabilities, and not the classes, keeps the edges of a large mask smooth. Only
    the classes that win somewhere are resized, one at a time.
    """
    labels, highest = np.zeros(size, np.int32), np.full(size, -np.inf, np.float32)
    for number in np.unique(probabilities.argmax(0)).tolist():
        plane = Image.fromarray(probabilities[number].astype(np.float32))
        resized = np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR))
        labels[resized > highest] = number
        np.maximum(highest, resized, out=highest)
    return labels


def _viewable(classes: int) -> MaskFormat:
    """Returns a format whose values are the class numbers, with a palette that makes them show."""
    if classes > _MOST_IN_PALETTE:
        return MaskFormat.plain(classes)
    colours = np.array([(0, 0, 0), *map(class_colour, range(1, classes))])
    return MaskFormat(tuple(range(classes)), palette=tuple(shades_of(colours).tolist()))


def _folded(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()
