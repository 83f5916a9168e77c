"""Finds the inputs, the targets and the class names among the arrays of an .npz file."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.tools.data.names import HELD_OUT, Part, composed, part_of, words
from ortgrad.tools.data.npz.archive import open_archive
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.source import Source
from ortgrad.tools.text import some

# The first of each is the usual name, and wins over the others.
_INPUTS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0", "imgs", "img")
_TARGETS = ("y", "labels", "label", "targets", "target", "masks", "arr_1", "mask")
_CLASS_NAMES = ("class_names", "classes", "label_names", "target_names")
_SHORT = {Part.TRAINING: ("tr", "trn"), Part.VALIDATION: ("va",), Part.TEST: ("te", "ts", "tst")}
_SELECTORS = frozenset({"idx", "index", "indices", "ids", "mask", "is"})
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MOST_CLASSES = 2**20


def read_npz(
    path: Path, input_names: Sequence[str], *, for_training: bool, first_edition: bool, copies: int
) -> tuple[Source | None, Source | None]:
    """Returns the file's training examples and its held-out ones. At least one is there.

    Unless it is `for_training`, the training examples are read only if none are held out.
    """
    with open_archive(path, copies) as archive, blame(str(path)):
        rows = functools.cache(lambda key: archive[key]())
        arrays = _Arrays(path, list(archive), rows, input_names, first_edition)
        if for_training and not first_edition:
            arrays.refuse_selectors()
        held = (arrays.part([name], part) for part in HELD_OUT for name in _spellings(part))
        held_out = next(filter(None, held), None)
        if held_out is not None and not for_training:
            return None, held_out
        # A plain x beside x_train is likely to be the whole data set, with its test examples.
        marks = [_spellings(Part.TRAINING), [""]][:: -1 if first_edition else 1]
        main = next(filter(None, (arrays.part(each, Part.TRAINING) for each in marks)), None)
        if main is None and first_edition and held_out is not None:
            return held_out, None
        if main is None:
            wanted = "x" if len(input_names) == 1 else ", ".join(input_names)
            found = _listed(list(archive))
            aside = "" if held_out is None else f"; {held_out.key!r} is never trained on"
            raise InputError(f"it must hold the arrays {wanted} and y, but has {found}{aside}")
    return main, held_out


def read_npz_inputs(path: Path, input_names: Sequence[str]) -> Source:
    """Returns the inputs to predict for: the test part, or else the next one that is there.

    The file needs no targets, and may be a single array. The source's targets are all 0.
    """
    with open_archive(path) as archive, blame(str(path)):
        rows = functools.cache(lambda key: archive[key]())
        arrays = _Arrays(path, list(archive), rows, input_names, first_edition=False)
        parts = [*map(_spellings, reversed(HELD_OUT)), [""], _spellings(Part.TRAINING)]
        found = next(filter(None, map(arrays.input_keys, parts)), {})
        if len(archive) == len(input_names) == 1:
            found = {input_names[0]: next(iter(archive))}
        arrays.require_inputs(found)
        first = next(iter(found.values()))
        targets = Rows.of(np.zeros(len(rows(first)), np.uint8))
        return Source(path, arrays.checked(found, targets), targets, key=first or path.stem)


@dataclasses.dataclass(frozen=True)
class _Arrays:
    path: Path
    keys: list[str]
    rows: Callable[[str], Rows]
    input_names: Sequence[str]
    first_edition: bool

    def part(self, marks: Collection[str], part: Part) -> Source | None:
        """Returns the arrays that carry one of `marks`, or None if the file has no such part."""
        found = self.input_keys(marks)
        others = [key for key in self.keys if key not in found.values()]
        target = self._find(others, _TARGETS, marks)
        # Competitions publish their test examples without labels.
        complete = len(found) == len(self.input_names) and target is not None
        if (not found and target is None) or (part is Part.TEST and not complete):
            return None
        self.require_inputs(found)
        first = next(iter(found.values()))
        if target is None:
            has = f"; the other arrays are {_listed(others)}" if others else ""
            raise InputError(f"{first!r} has no targets, such as an array y{has}")
        targets = self.rows(target)
        inputs = self.checked(found, targets)
        with blame(f"array {target!r}"):
            _check(targets, targets, may_be_text=True)
        targets = targets.map(self._text) if targets.dtype.kind in "SU" else targets
        return Source(self.path, inputs, targets, self._class_names(), key=first)

    def input_keys(self, marks: Collection[str]) -> dict[str, str]:
        """Returns the key of each input that has an array with one of `marks`."""
        aliases = _INPUTS if len(self.input_names) == 1 else ()
        keys = {name: self._find(self.keys, [name, *aliases], marks) for name in self.input_names}
        return {name: key for name, key in keys.items() if key is not None}

    def require_inputs(self, found: Collection[str]) -> None:
        missing = some([repr(name) for name in self.input_names if name not in found], 3)
        require(not missing, f"it has no array for input {missing} among {_listed(self.keys)}")

    def checked(self, keys: Mapping[str, str], targets: Rows) -> dict[str, Rows]:
        inputs = {name: self.rows(key) for name, key in keys.items()}
        for name, rows in inputs.items():
            with blame(f"array {keys[name]!r}"):
                _check(rows, targets, may_be_text=False)
        return inputs

    def refuse_selectors(self) -> None:
        """Refuses a file whose test examples lie among the others, marked by a list of rows."""
        if self.input_keys(_spellings(Part.TRAINING)):
            return
        for key in self.keys:
            selects = part_of(key) is not None and not _SELECTORS.isdisjoint(words(key))
            named = (selects or key.lower() in ("split", "splits")) and key not in self.input_names
            if named and self.rows(key).ndim == 1 and len(self.rows(key)) > 1:
                advice = "save the parts as x_train, y_train, x_test and y_test"
                raise InputError(f"{key!r} seems to mark the held-out examples; {advice}")

    def _find(self, keys: list[str], names: Sequence[str], marks: Collection[str]) -> str | None:
        """Returns the key that joins one of `names` with one of `marks`, such as X_train.

        The input's own name, x and y win over the other names. Any other tie is refused.
        """
        matches = {
            name: [key for key in keys if any(_joins(key, name, mark) for mark in marks)]
            for name in names
        }
        usual = (each for name, each in matches.items() if name in (names[0], "x") and each)
        found = next(usual, None) or [*dict.fromkeys(itertools.chain(*matches.values()))]
        if names[0] in found or self.first_edition:
            return names[0] if names[0] in found else next(iter(found), None)
        listed = " and ".join(map(repr, found))
        require(len(found) < 2, f"{listed} could each be {names[0]!r}; keep only one of them")
        return next(iter(found), None)

    def _class_names(self) -> list[str] | None:
        known = _CLASS_NAMES[:2] if self.first_edition else _CLASS_NAMES
        key = next(filter(None, (self._find(self.keys, [name], [""]) for name in known)), None)
        if key is None:
            return None
        names = self.rows(key).whole().ravel()
        if names.size == 1 and names.dtype.kind in "iuf":
            is_count = 1 <= names[0] <= _MOST_CLASSES and names[0] % 1 == 0
            require(is_count, f"array {key!r}: {names[0]} is no number of classes")
            names = np.arange(int(names[0]))
        return [str(name) for name in (self._text(names) if names.dtype.kind in "SU" else names)]

    def _text(self, array: Array) -> Array:
        text = np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        return text if self.first_edition else np.vectorize(composed, otypes=[str])(text)


def _listed(keys: Sequence[str]) -> str:
    return some([repr(key) if key else "one unnamed array" for key in keys], 8)


def _spellings(part: Part) -> tuple[str, ...]:
    return *part.value, *_SHORT[part]


def _joins(key: str, name: str, mark: str) -> bool:
    """Returns whether a key is a name with a mark before or after it, in any case."""
    name, gap = re.escape(name), "[-_ ./]?"
    pattern = f"{name}{gap}{mark}|{mark}(?:{gap}set)?{gap}{name}" if mark else name
    return re.fullmatch(pattern, key, re.IGNORECASE) is not None


def _check(array: Rows, targets: Rows, *, may_be_text: bool) -> None:
    filled = array.ndim > 0 and 0 not in array.shape
    require(filled, f"it has no examples: its shape is {array.shape}")
    rows = len(targets) if targets.ndim else 0
    require(len(array) == rows, f"it has {len(array):,} examples, but there are {rows:,} targets")
    if is_float(array.dtype):
        fits = all(abs(end) <= _LARGEST_FLOAT32 for end in array.span())
        require(fits, "it holds NaN, infinity, or too much for float32")
    else:
        kinds = "biuSU" if may_be_text else "biu"
        require(array.dtype.kind in kinds, f"it must hold real numbers, not {array.dtype}")
