"""Decides which class each value stands for, from the values that all the masks use."""

import collections
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.folders.mask_files import NO_INDEX, Entry, MaskFile
from ortgrad.tools.data.masks import COLOUR, VOID, MaskFormat, show_shade
from ortgrad.tools.text import some

_WHITE, _DEEP_WHITE = 255, 65535
_MID_GREYS = range(24, 232)  # JPEG's ripples around black and white stay outside these.
_BINARY = MaskFormat((0, _WHITE))
# Values are class numbers if all are under this, or if a quarter of those up to the last occur.
_SMALL = 32
_FEW_BLENDS = 8


class Census:
    """Counts the values in the masks of one part of a data set."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lossy = folder, False
        self._counts = collections.defaultdict[Entry, Array](lambda: np.zeros(3, np.int64))
        self._first_file: dict[Entry, Path] = {}
        self._white_beside_a_class = False

    def add(self, path: Path, mask: MaskFile) -> None:
        self._lossy |= mask.lossy
        for entry, counts in zip(mask.entries, mask.counts, strict=True):
            self._counts[entry] += counts
            self._first_file.setdefault(entry, path)
        values = {shade if index == NO_INDEX else index for index, shade in mask.entries}
        self._white_beside_a_class |= _WHITE in values and len(values - {0}) > 1

    def decide(self, ignore_index: int) -> MaskFormat:
        """Returns the format that the masks have, or refuses them if that is unclear."""
        if self._is_smoothed():
            return _BINARY
        palette = self._shared_palette()
        values = sorted(palette or {shade for _, shade in self._counts})
        if ignore_index in values:
            void, values = ignore_index, [value for value in values if value != ignore_index]
        elif values[-1] in (_WHITE, _DEEP_WHITE) and any(values[:-1]) and _are_numbers(values[:-1]):
            self._require_void_beside_a_class(values)
            void, values = values[-1], values[:-1]
        else:
            void = None
        only = some(list(map(show_shade, values)), 1) or "void"
        require(any(values), f"{self._folder}: every pixel of its masks is {only}")
        if _are_numbers(values):
            values = list(range(values[-1] + 1))
            void = _WHITE if void is None and values[-1] < _WHITE else void
        shades = palette and tuple(palette.get(index, 0) for index in range(values[-1] + 1))
        return MaskFormat(tuple(values), void, shades or None)

    def classes(self, form: MaskFormat) -> dict[Entry, int]:
        """Returns the class number of each entry, or refuses one that the format lacks."""
        if self._is_smoothed() and len(form.values) == 2:
            return {entry: int(entry[1] > _WHITE // 2) for entry in self._counts}
        numbers = {value: number for number, value in enumerate(form.values)}
        numbers |= {} if form.void is None else {form.void: VOID}
        result = {}
        for entry, path in self._first_file.items():
            value = _value(entry, form)
            known = some(list(map(show_shade, form.values)), 8)
            require(value in numbers, f"{path}: {show_shade(value)} is none of the classes {known}")
            result[entry] = numbers[value]
        unlabelled = VOID in result.values() and max(result.values()) <= 0
        doubt = f"{self._folder}: its masks have {form.void} and no class, so it is unclear"
        require(not unlabelled, f"{doubt} whether that is void; save all masks in the same way")
        return result

    def _shared_palette(self) -> dict[int, int] | None:
        """Returns the shade of each index, if the indices mean the same in all the files.

        Programs that shrink PNG files give each its own palette, and then only colours count.
        """
        palette = dict(self._counts.keys())
        shared = NO_INDEX not in palette and len(palette) == len(self._counts)
        return palette if shared and set(palette.values()) != {0, _WHITE} else None

    def _is_smoothed(self) -> bool:
        """Returns whether the masks are black and white with blends between, as JPEG leaves them.

        Masks of several classes cannot be recovered from such blends, and are refused.
        """
        counts = collections.defaultdict[int, Array](lambda: np.zeros(3, np.int64))
        for (_, shade), each in self._counts.items():
            counts[shade] += each
        shades = sorted(counts)
        if shades[-1] == 0 or (len(shades) <= 2 and shades[0] == 0 and not self._lossy):
            return False

        solid = {shade for shade, (pixels, equal, _) in counts.items() if equal > pixels / 4}
        mid_greys = (counts[shade] for shade in shades if shade in _MID_GREYS)
        greys, equal_greys, level_greys = sum(mid_greys, np.zeros(3))
        only_on_edges = equal_greys <= greys / 16 and level_greys <= greys / 8
        between = [shade for shade in shades if 0 < shade < _WHITE]
        reaches_white = _MID_GREYS.stop <= shades[-1] <= _WHITE
        blends = [shade for shade in shades if shade not in solid and shade >= _MID_GREYS.start]
        bright_blends = sum(_WHITE // 2 < shade < _WHITE for shade in blends)
        smooth = self._lossy or (len(between) >= 3 and bright_blends > 0)
        if smooth and reaches_white and only_on_edges:
            return True
        blended = bool(solid) and len(blends) >= max(_FEW_BLENDS, len(shades) / 2)
        if self._lossy or blended:
            how = "JPEG" if self._lossy else "smoothing"
            advice = "save them as PNG, and resize them only by nearest neighbour"
            raise InputError(f"{self._folder}: {how} has blended its masks' classes; {advice}")
        return False

    def _require_void_beside_a_class(self, values: list[int]) -> None:
        """Refuses a mixture of masks of 0 and 1 with masks of 0 and 255."""
        if values[-2:] == [1, _WHITE] and not self._white_beside_a_class:
            doubt = "some of its masks have 1 and others have 255, which may be one class"
            advice = "save all in the same way, or give --ignore-index 255 if that is void"
            raise InputError(f"{self._folder}: {doubt}; {advice}")


def _are_numbers(values: Collection[int]) -> bool:
    """Returns whether values are class numbers, rather than shades that were chosen to be seen."""
    return max(values) < min(COLOUR, max(_SMALL, 4 * len(values)))


def _value(entry: Entry, form: MaskFormat) -> int:
    """Returns an entry in the format's terms, though its file may be of another kind."""
    index, shade = entry
    if form.palette is None:
        return shade if index == NO_INDEX or shade in (*form.values, form.void) else index
    if index == form.void or form.palette[index : index + 1] == (shade,):
        return index
    if shade in form.palette:
        return form.palette.index(shade)
    return shade if index == NO_INDEX else index
