"""Describes how mask files stand for classes, and writes and resizes masks."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.pictures import Size

VOID = -1  # This is the class number of a pixel that counts for nothing.

# A shade is one number for a pixel: a grey level, or this bit plus a colour as 0xRRGGBB.
COLOUR = 1 << 24


@dataclasses.dataclass(frozen=True)
class MaskFormat:
    """Holds the value that stands for each class in a mask file, and the value for no class.

    A value is an index into `palette` if there is one, and otherwise a shade.
    """

    values: tuple[int, ...]
    void: int | None = None
    palette: tuple[int, ...] | None = None

    @classmethod
    def plain(cls, classes: int) -> "MaskFormat":
        """Returns the format in which each grey level is its class number."""
        return cls(tuple(range(classes)))

    def class_names(self) -> list[str]:
        if len(self.values) == 2 and self.values[0] == 0:
            return ["background", "foreground"]
        return [show_shade(value, self._is_coloured) for value in self.values]

    def image(self, labels: Array, size: Size | None = None) -> Image.Image:
        """Returns [H, W] class numbers as a mask of this format and size, to be saved as PNG."""
        labels = nearest(labels.astype(np.intp), size or labels.shape)
        if self._is_coloured:
            return Image.fromarray(colours_of(self.values)[labels])
        image = Image.fromarray(np.array(self.values, np.min_scalar_type(max(self.values)))[labels])
        if self.palette is not None:
            image.putpalette(colours_of(self.palette).tobytes())
        return image

    @property
    def _is_coloured(self) -> bool:
        return max(self.values) >= COLOUR


def shades_of(colours: Array) -> Array:
    """Converts [..., 3] bytes to shades."""
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32)
    packed = COLOUR | red << 16 | green << 8 | blue
    return np.asarray(np.where((red == green) & (green == blue), red, packed))


def colours_of(shades: Sequence[int]) -> Array:
    """Converts shades to [N, 3] bytes."""
    array = np.array(shades)[:, None]
    return np.asarray(np.where(array < COLOUR, array, array >> [16, 8, 0]) & 255, np.uint8)


def show_shade(shade: int, as_colour: bool = False) -> str:
    return f"#{colours_of([shade]).tobytes().hex()}" if as_colour or shade >= COLOUR else str(shade)


def nearest(array: Array, size: Sequence[int], axis: int = 0) -> Array:
    """Resizes two axes, from `axis` on. Each new pixel takes the old one under its centre."""
    for place, side in enumerate(size, axis):
        if array.shape[place] != side:
            array = array.take((2 * np.arange(side) + 1) * array.shape[place] // (2 * side), place)
    return array


def covers(mask: Sequence[int], picture: Sequence[int]) -> bool:
    """Returns whether two grids show one scene: equal, or one a whole factor finer."""
    small, large = sorted((tuple(mask), tuple(picture)))
    return any(
        all(a in (b // factor, -(-b // factor)) for a, b in zip(small, large, strict=True))
        for factor in range(1, max(large) + 1)
    )
