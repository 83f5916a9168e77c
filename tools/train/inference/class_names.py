"""Finds the names of a model's classes, in a text file or in the model's metadata."""

import ast
import contextlib
from collections.abc import Mapping
from pathlib import Path

from ortgrad.opset.core.errors import require
from ortgrad.tools.data.folders.listing import read_lines
from ortgrad.tools.data.names import composed

_EXPORTERS_KEYS = ("names", "id2label", "class_names", "classes", "labels")
_LONGEST_ENTRY = 2**21


def read_names(path: Path, width: int | None) -> list[str]:
    names = read_lines(path)
    has = f"it names {len(names):,} classes, but the model's output has {width}"
    require(fit(names, width), f"{path}: {has}")
    return names


def exporters_names(metadata: Mapping[str, str], width: int | None) -> list[str] | None:
    """Returns the names that an exporter stored: a list, or a map from each class number.

    They are read as a Python literal, which Ultralytics writes, and which also covers such JSON.
    """
    for text in (metadata.get(key, "") for key in _EXPORTERS_KEYS):
        with contextlib.suppress(
            KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError
        ):
            names = ast.literal_eval(text[:_LONGEST_ENTRY])
            if isinstance(names, dict):
                by_number = {int(number): name for number, name in names.items()}
                names = [by_number[number] for number in range(len(names))]
            if isinstance(names, list) and fit(names, width):
                return list(map(composed, names))
    return None


def fit(names: list[str], width: int | None) -> bool:
    """Returns whether there is a name for each unit of an output. One unit has two."""
    return width is None or len(names) == max(width, 2)
