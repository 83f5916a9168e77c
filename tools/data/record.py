"""Stores a model's classes and preprocessing in its metadata, and reads them back."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

from ortgrad.opset.core.errors import InputError
from ortgrad.tools.data.masks import COLOUR, MaskFormat, show_shade
from ortgrad.tools.data.names import composed
from ortgrad.tools.data.pictures import Normalization, PictureFormat, Size

CLASSES_KEY = "ortgrad.classes"
PICTURES_KEY = "ortgrad.pictures"
MASKS_KEY = "ortgrad.masks"

_UNCHANGED = (0,), (1,)
_Value = TypeVar("_Value")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Holds the fields of a `PictureFormat` that the model's input does not tell."""

    size: Size
    normalize: Normalization | None
    white: int | None

    @classmethod
    def of(cls, form: PictureFormat) -> "Preprocessing":
        return cls(form.size, form.normalize, form.white)


@dataclasses.dataclass(frozen=True)
class Record:
    """Holds what a training run records for those who use its model."""

    classes: list[str] | None = None
    pictures: Preprocessing | None = None
    masks: MaskFormat | None = None

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> "Record":
        return cls(
            _entry(metadata, CLASSES_KEY, _read_classes),
            _entry(metadata, PICTURES_KEY, _read_pictures),
            _entry(metadata, MASKS_KEY, _read_masks),
        )

    def write(self, metadata: MutableMapping[str, str]) -> None:
        """Stores the record, and removes whatever an earlier training stored."""
        entries = {
            CLASSES_KEY: self.classes,
            PICTURES_KEY: self.pictures and _pictures_json(self.pictures),
            MASKS_KEY: self.masks and _masks_json(self.masks),
        }
        for key, value in entries.items():
            metadata.pop(key, None)
            if value is not None:
                metadata[key] = json.dumps(value)


def _pictures_json(pictures: Preprocessing) -> dict[str, Any]:
    mean, std = pictures.normalize or _UNCHANGED
    white = {} if pictures.white == 1 else {"white": pictures.white}
    return {"size": pictures.size, "mean": mean, "std": std, **white}


def _masks_json(masks: MaskFormat) -> dict[str, Any]:
    values = [value if value < COLOUR else show_shade(value) for value in masks.values]
    palette = masks.palette and [show_shade(shade, as_colour=True) for shade in masks.palette]
    return {"values": values, "void": masks.void, "palette": palette}


def _entry(metadata: Mapping[str, str], key: str, read: Callable[[Any], _Value]) -> _Value | None:
    if key not in metadata:
        return None
    try:
        return read(json.loads(metadata[key]))
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the model's metadata entry {key!r} is damaged") from error


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError


def _read_classes(names: Any) -> list[str]:
    _expect(isinstance(names, list))
    return list(map(composed, names))


def _read_pictures(fields: Any) -> Preprocessing:
    height, width = fields["size"]
    mean, std = (tuple(map(float, fields[key])) for key in ("mean", "std"))
    white = fields.get("white", 1)
    _expect(all(type(side) is int and side > 0 for side in (height, width)))
    _expect(bool(mean) and all(map(math.isfinite, mean + std)) and min(std) > 0)
    _expect(white in (1, 255, None))
    return Preprocessing((height, width), None if (mean, std) == _UNCHANGED else (mean, std), white)


def _read_masks(fields: Any) -> MaskFormat:
    values, void = tuple(map(_read_shade, fields["values"])), fields["void"]
    palette = None if fields["palette"] is None else tuple(map(_read_shade, fields["palette"]))
    _expect(bool(values) and (palette is None or max(values) < len(palette) <= 256))
    return MaskFormat(values, None if void is None else _read_shade(void), palette)


def _read_shade(value: Any) -> int:
    if not isinstance(value, str):
        _expect(type(value) is int and 0 <= value < 2**16)
        return int(value)
    red, green, blue = bytes.fromhex(value.removeprefix("#"))
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue
