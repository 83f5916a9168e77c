"""Says what a model's output stands for, and lines it up with the targets."""

import contextlib
import dataclasses
import json
import typing
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Literal

import numpy as np

from ortgrad.graphs.training.head.meaning import OutputMeaning
from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array

# Of "classes" exactly one applies, any number of "labels" may, and "values" are a regression.
Kind = Literal["classes", "labels", "values"]

OUTPUT_KEY = "ortgrad.output"

_KINDS_OF_LOSSES: Mapping[str, Kind] = {
    "cross_entropy": "classes",
    "binary_cross_entropy": "labels",
    "mse": "values",
    "l1": "values",
}


@dataclasses.dataclass(frozen=True)
class Readout:
    """Describes what one output of a model is asked for.

    A single unit stands for the second of two classes. `error` ranks a regression's results.
    """

    meaning: OutputMeaning
    kind: Kind
    names: Sequence[str] | None = None
    ignore_index: int = -100
    error: Literal["mse", "l1"] = "mse"

    def __post_init__(self) -> None:
        if self.kind == "labels" and self.meaning.width == 1:
            object.__setattr__(self, "kind", "classes")

    def name(self, number: int) -> str:
        return self.names[number] if self.names and number < len(self.names) else str(number)

    def arranged(self, array: Array) -> Array:
        """Returns an output as [N, C, ...], without the other axes of size 1."""
        axis = self.meaning.axis
        array = array[:, None] if array.ndim == axis else np.moveaxis(array, axis, 1)
        return array.reshape(*array.shape[:2], *squeezed(array.shape[2:]))

    def probabilities(self, output: Array) -> Array:
        """Returns the probabilities as [N, C, ...]. A single unit gives those of two classes."""
        single = self.arranged(output).shape[1] == 1
        exclusive = self.kind == "classes" and not single
        with np.errstate(invalid="ignore", over="ignore"):
            shares = self.arranged(self.meaning.probabilities(output, exclusive=exclusive))
        return np.concatenate([1 - shares, shares], 1) if single else shares

    def aligned(self, targets: Array, output: Array) -> Array:
        """Returns the targets as [N, C, ...] if they have the output's shape, or else as [N, ...].

        Only class numbers may lack the output's class axis.
        """
        given, places = squeezed(targets.shape[1:]), self.arranged(output).shape[2:]
        if given == squeezed(output.shape[1:]):
            return self.arranged(targets.reshape(output.shape))
        wanted = list(places if self.kind == "classes" else output.shape[1:])
        fits = self.kind == "classes" and given == places
        require(fits, f"the targets have shape {list(targets.shape[1:])}, not {wanted}")
        return targets.reshape(len(targets), *places)


def kind_of_loss(loss: str) -> Kind | None:
    """Returns the kind of output that a loss trains, or None if it may train several kinds."""
    return _KINDS_OF_LOSSES.get(loss)


def usual_kind(meaning: OutputMeaning) -> Kind:
    """Returns the kind that an output's own activation suggests."""
    independent = meaning.activation is not None and not meaning.activation.is_exclusive
    return "labels" if independent else "classes"


@dataclasses.dataclass(frozen=True)
class OutputRecord:
    """Holds which output of a model was trained, and as what. None leaves either to the model."""

    name: str | None = None
    kind: Kind | None = None
    ignore_index: int = -100

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> "OutputRecord":
        with contextlib.suppress(AttributeError, RecursionError, ValueError):
            fields = json.loads(metadata.get(OUTPUT_KEY, "{}"))
            record = cls(fields.get("name"), fields.get("kind"), fields.get("ignore_index", -100))
            typed = isinstance(record.name, str | None) and isinstance(record.ignore_index, int)
            if typed and record.kind in (None, *typing.get_args(Kind)):
                return record
        raise InputError(f"the model's metadata entry {OUTPUT_KEY!r} is damaged")

    def write(self, metadata: MutableMapping[str, str]) -> None:
        metadata[OUTPUT_KEY] = json.dumps(dataclasses.asdict(self))


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
