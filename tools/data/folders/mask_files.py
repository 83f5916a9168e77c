"""Decodes a mask's file, without deciding yet which classes its values stand for."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.folders.decoding import Upright, open_upright
from ortgrad.tools.data.masks import nearest, shades_of
from ortgrad.tools.data.pictures import Size

NO_INDEX = -1

_MOST_COLOURS = 256
_GREY_ENOUGH = 32  # Lossy compression tints a grey pixel by less than this.
_RIPPLE, _RIPPLE_REACH = 16, 2  # JPEG varies a flat region by less than this, over this distance.
_SHAPE_TOLERANCE = 0.05

# This is a pixel's index into its file's palette, or NO_INDEX, and its shade.
Entry = tuple[int, int]


class UnusableMask(InputError):
    """A mask that was saved in a way that has destroyed its classes. The others will be alike."""


@dataclasses.dataclass(frozen=True)
class MaskFile:
    """Holds a mask at the model's size, as places in a list of the entries that it uses.

    `counts` has three numbers for each entry, all from the mask at its own size: its pixels, those
    that equal their neighbours, and those that are merely close to them. A real class has regions,
    and so has many of the last two kinds. A value that smoothing has made lies on edges.
    """

    places: Array
    entries: tuple[Entry, ...]
    counts: Array
    lossy: bool


def read_mask(path: Path, picture: Upright, size: Size) -> MaskFile:
    mask = open_upright(path)
    image = mask.image
    # A tool that ignores EXIF data leaves a mask that lies as its picture is stored.
    if not _same_shape(mask.size, picture.size) and picture.turn is not None and mask.turn is None:
        image = image.transpose(picture.turn)
    require(_same_shape((image.height, image.width), picture.size), "not its picture's shape")
    lossy = mask.file_format in ("JPEG", "MPO")
    plane, shades = _plane(path, image, lossy)
    pixels = np.bincount(plane.ravel())
    used = np.flatnonzero(pixels)
    solid = level = _count_like_neighbours(plane, plane, 1, 0)
    if len(used) > 2:
        brightness = plane if shades is None else shades[plane]
        level = _count_like_neighbours(plane, brightness, _RIPPLE_REACH, _RIPPLE)
    counts = np.stack([pixels, solid, level], 1)[used]
    indices = used.tolist() if image.mode == "P" else [NO_INDEX] * len(used)
    entries = tuple(zip(indices, (used if shades is None else shades[used]).tolist(), strict=True))
    places = (np.cumsum(pixels > 0) - 1).astype(np.min_scalar_type(len(used) - 1))
    return MaskFile(places[nearest(plane, size)], entries, counts, lossy)


def _count_like_neighbours(plane: Array, values: Array, reach: int, tolerance: int) -> Array:
    """Counts, for each number in `plane`, the pixels that resemble four at distance `reach`."""
    before, inner, after = slice(-2 * reach), slice(reach, -reach), slice(2 * reach, None)
    centre = values[inner, inner]
    alike = np.ones(centre.shape, bool)
    for place in ((before, inner), (after, inner), (inner, before), (inner, after)):
        alike &= np.maximum(centre, values[place]) - np.minimum(centre, values[place]) <= tolerance
    return np.bincount(plane[inner, inner][alike], minlength=int(plane.max()) + 1)


def _same_shape(first: Size, second: Size) -> bool:
    a, b = first[0] * second[1], first[1] * second[0]
    return abs(a - b) <= _SHAPE_TOLERANCE * max(a, b)


def _plane(path: Path, image: Image.Image, lossy: bool) -> tuple[Array, Array | None]:
    """Returns a small number for each pixel, and the shade of each number unless it is its own."""
    if image.mode == "P":
        palette = np.zeros((_MOST_COLOURS, 3), np.uint8)
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
        return np.asarray(image), shades_of(palette)
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), None
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not ((values >= 0) & (values < 2**16) & (values == np.rint(values))).all():
            raise UnusableMask(f"{path}: a mask must hold whole numbers from 0 to 65535")
        return values.astype(np.uint16), None
    colours = _on_black(np.asarray(image.convert("RGBA")))
    tint = int(np.abs(colours[..., 1:].astype(np.int16) - colours[..., :1]).max())
    found = None if lossy or not tint else Image.fromarray(colours).getcolors(_MOST_COLOURS)
    if found is not None:
        shades = np.sort(shades_of(np.array([colour for _, colour in found])))
        return np.searchsorted(shades, shades_of(colours)).astype(np.uint8), shades
    if tint > _GREY_ENOUGH:
        cause = "its colours are blended, as by JPEG or smooth resizing, so its classes are unclear"
        raise UnusableMask(f"{path}: {cause}; save masks as PNG, with one colour for each class")
    return colours[..., 1], None


def _on_black(rgba: Array) -> Array:
    """Returns RGB in which what is transparent is black. Black strokes on nothing become white."""
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if alpha.min() == 255:
        return np.ascontiguousarray(colours)
    visible = np.where(alpha > 127, colours, 0)
    return visible if visible.any() else np.where(alpha > 127, 255, visible).astype(np.uint8)
