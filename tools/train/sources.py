"""Holds data as the user's files have it, and finds the inputs and targets in an .npz file."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from ortgrad.opset.core.errors import InputError, blame, require
from ortgrad.opset.core.numerics import Array, is_float
from ortgrad.tools.array_files import read_named
from ortgrad.tools.text import some

# These are the usual names of a data set's parts. Of the held-out names, the first one found is
# used.
TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "test", "testing")

_INPUTS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0")
_TARGETS = ("y", "labels", "label", "targets", "target", "masks", "arr_1")
_CLASS_NAMES = ("class_names", "classes")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Source:
    """Holds the data of one file or folder.

    The first axis of each array counts the examples. Targets that are strings are class names.
    """

    path: Path
    inputs: Mapping[str, Array]
    targets: Array
    class_names: list[str] | None = None


def read_npz(path: Path, input_names: Sequence[str]) -> tuple[Source, Source | None]:
    """Returns the file's training examples, and its held-out examples if it has any."""
    arrays = read_named(path)
    with blame(str(path)):
        listed = _find(arrays, _CLASS_NAMES, [""])
        names = None if listed is None else [str(name) for name in _text(arrays[listed]).ravel()]
        held = (_part(path, arrays, input_names, [part], names) for part in HELD_OUT)
        held_out = next(filter(None, held), None)
        main = _part(path, arrays, input_names, ["", *TRAINING], names)
        if main is None and held_out is None:
            wanted = "x" if len(input_names) == 1 else ", ".join(input_names)
            found = some([repr(name) if name else "one unnamed array" for name in arrays], 8)
            raise InputError(f"it must hold the arrays {wanted} and y, but has {found}")
    if main is None:
        assert held_out is not None
        return held_out, None
    return main, held_out


def _part(
    path: Path,
    arrays: Mapping[str, Array],
    input_names: Sequence[str],
    parts: Collection[str],
    class_names: list[str] | None,
) -> Source | None:
    """Returns the arrays of one part of the data set, or None if the file lacks that part."""
    aliases = _INPUTS if len(input_names) == 1 else ()
    keys = {name: _find(arrays, [name, *aliases], parts) for name in input_names}
    found = {name: key for name, key in keys.items() if key is not None}
    target = _find([key for key in arrays if key not in found.values()], _TARGETS, parts)
    if not found and target is None:
        return None
    missing = [name for name in input_names if name not in found]
    require(not missing, f"it has no array for input {some(list(map(repr, missing)), 3)}")
    if target is None:
        raise InputError(f"{next(iter(found.values()))!r} has no targets, such as an array y")
    for key in (*found.values(), target):
        with blame(f"array {key!r}"):
            _check(arrays[key], arrays[target], may_be_text=key == target)
    inputs = {name: arrays[key] for name, key in found.items()}
    return Source(path, inputs, _text(arrays[target]), class_names)


def _find(keys: Collection[str], words: Sequence[str], parts: Collection[str]) -> str | None:
    """Returns the first key that joins one of `words` with one of `parts`, such as X_train."""
    lowered = {key.lower(): key for key in keys}
    forms = (
        form.lower()
        for word in words
        for part in parts
        for form in ((f"{word}_{part}", f"{part}_{word}") if part else (word,))
    )
    return next((lowered[form] for form in forms if form in lowered), None)


def _text(array: Array) -> Array:
    return np.strings.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array


def _check(array: Array, targets: Array, *, may_be_text: bool) -> None:
    require(array.ndim > 0 and array.size > 0, f"it has no examples: its shape is {array.shape}")
    rows = len(targets) if targets.ndim else 0
    require(len(array) == rows, f"it has {len(array):,} examples, but there are {rows:,} targets")
    if is_float(array.dtype):
        with np.errstate(invalid="ignore"):
            largest = max(abs(float(array.min())), abs(float(array.max())))
        require(largest <= _LARGEST_FLOAT32, "it holds NaN, infinity, or too much for float32")
    else:
        kinds = "biuSU" if may_be_text else "biu"
        require(array.dtype.kind in kinds, f"it must hold real numbers, not {array.dtype}")
