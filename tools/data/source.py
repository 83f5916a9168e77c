"""Defines what the readers of data are given, and what they return."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ortgrad.graphs.training.run.targets import TensorInfo
from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import is_float
from ortgrad.tools.data.masks import MaskFormat
from ortgrad.tools.data.pictures import Normalization, Size
from ortgrad.tools.data.rows import Rows


class Reporter(Protocol):
    """Tells the user how the reading goes."""

    def note(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def task(
        self, title: str, total: int
    ) -> contextlib.AbstractContextManager[Callable[[str], None]]: ...


@dataclasses.dataclass(frozen=True)
class Choices:
    """Holds the flags that decide how data is read.

    `first_edition` is set for a run that release 0.1.0 began. Such a run must go on with the very
    examples, order and preprocessing that it had.
    """

    image_size: Size | None = None
    normalize: Normalization | None = None
    ignore_index: int = -100
    first_edition: bool = False


@dataclasses.dataclass(frozen=True)
class Source:
    """Holds one part of a data set, such as its training examples.

    Targets that are strings are class names. If there are `masks`, the targets are their class
    numbers, with VOID for a pixel that has none.
    """

    path: Path
    inputs: Mapping[str, Rows]
    targets: Rows
    class_names: list[str] | None = None
    masks: MaskFormat | None = None
    files: Sequence[Path] | None = None  # Of a folder: the picture of each example.
    key: str | None = None  # Of an .npz file: the name of the first input's array.

    @property
    def title(self) -> str:
        return str(self.path) if self.key is None else f"{self.path} ({self.key})"

    def name(self, row: int) -> str:
        return f"{self.key}[{row}]" if self.files is None else str(self.files[row])

    def require_exact(self, inputs: Sequence[TensorInfo]) -> None:
        """Refuses values that an input of an integer type would round."""
        for info in (info for info in inputs if not is_float(info.dtype)):
            has = f"input {info.name!r} has values that {info.dtype} cannot hold"
            for chunk in self.inputs[info.name].chunks():
                exact = np.array_equal(chunk.astype(info.dtype, copy=False), chunk)
                require(exact, f"{self.title}: {has}")
