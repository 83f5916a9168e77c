"""Decodes a picture's file, upright and at the size and with the channels that a model takes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ortgrad.opset.core.errors import InputError, require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.pictures import PictureFormat, Size, resized, scaled, with_channels

# Only these formats are opened. Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_DEEP_WHITE = np.iinfo(np.uint16).max
_SAMPLE = 32
_USUAL_SIDE = 224

# This is the change that undoes each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclasses.dataclass(frozen=True)
class Upright:
    """Holds a decoded image, and the turn that its EXIF data asked for and that it was given."""

    image: Image.Image
    turn: Image.Transpose | None
    file_format: str | None

    @property
    def size(self) -> Size:
        return self.image.height, self.image.width

    @property
    def has_extra_channel(self) -> bool:
        return self.image.has_transparency_data or self.image.mode == "RGBX"


def open_upright(path: Path, first_edition: bool = False) -> Upright:
    """Decodes a file, or raises an InputError that says in a few words why it cannot."""
    require(path.is_file(), "not a regular file")
    try:
        with path.open("rb") as file:
            image = Image.open(file, formats=_FORMATS)
            _keep_fourth_band(image)
            image.load()
            if first_edition:  # This also writes the EXIF data anew, which fails on much of it.
                ImageOps.exif_transpose(image, in_place=True)
            turn = _turn(image)
        return Upright(image if turn is None else image.transpose(turn), turn, image.format)
    except UnidentifiedImageError as error:
        raise InputError("not a picture of a known format") from error
    except MemoryError:
        raise
    except Exception as error:  # Pillow passes on whatever a decoder raises.
        raise InputError(getattr(error, "strerror", None) or "damaged or too large") from error


def _keep_fourth_band(image: Image.Image) -> None:
    """Has Pillow load a TIFF's fourth band, such as infrared, which it drops unless it is alpha."""
    tiles = image.tile if isinstance(image, TiffImagePlugin.TiffImageFile) else []
    if tiles and all(isinstance(tile.args, tuple) and tile.args[0] == "RGBX" for tile in tiles):
        image._mode = "RGBX"  # Pillow documents this attribute for those who write a decoder.


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels are good, whatever is wrong with the EXIF data.
        return None


def pixels_of(image: Image.Image, form: PictureFormat, first_edition: bool = False) -> Array:
    """Returns a picture as [H, W, C], in the first of uint8, uint16 and float32 that holds it."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_pixels(image, form, first_edition)
    if image.mode == "RGBX" and form.channels == 4:
        return resized(np.asarray(image), form.size)
    if form.channels % 2 == 0:
        return resized(np.asarray(image.convert("RGBA" if form.channels == 4 else "LA")), form.size)
    pixels = resized(np.atleast_3d(_opaque(image)), form.size)
    if pixels.shape[2] > form.channels:
        return _in_16_bits(with_channels(scaled(pixels), form.channels))
    return pixels.repeat(form.channels // pixels.shape[2], 2)


def _deep_pixels(image: Image.Image, form: PictureFormat, first_edition: bool) -> Array:
    """Converts a grey picture of more than 8 bits. Floats keep their values."""
    white = 1 if image.mode == "F" else _DEEP_WHITE
    pixels = np.asarray(image)[..., None].astype(np.float32) / white
    require(bool(np.isfinite(pixels).all()), "it holds NaN or infinity")
    inside = bool(pixels.min() >= 0 and pixels.max() <= 1)
    require(inside or not first_edition, f"its values are not all from 0 to {white}")
    pixels = resized(pixels, form.size).repeat(form.channels, 2)
    if form.channels % 2 == 0:
        pixels[..., -1] = 1
    return _in_16_bits(pixels) if inside and (image.mode != "F" or first_edition) else pixels


def _in_16_bits(unit: Array) -> Array:
    return np.asarray(np.rint(unit * _DEEP_WHITE), np.uint16)


def _opaque(image: Image.Image) -> Array:
    """Returns grey or RGB pixels, with a white background behind any transparency."""
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def typical_size(files: Sequence[Path], first_edition: bool = False) -> Size:
    """Returns the median size of a sample of the pictures.

    It is scaled down if it is larger than networks usually take.
    """
    spread = [*files[:: len(files) // _SAMPLE or 1], *files]
    sizes = itertools.islice(picture_sizes(spread, first_edition), 2 * _SAMPLE)
    median = np.median(list(sizes) or [(_USUAL_SIDE, _USUAL_SIDE)], axis=0)
    height, width = np.rint(median * min(1, _USUAL_SIDE / median.min()))
    return int(height), int(width)


def picture_sizes(files: Iterable[Path], first_edition: bool = False) -> Iterator[Size]:
    """Yields the size of each file that is a picture."""
    for path in files:
        with contextlib.suppress(InputError):
            yield open_upright(path, first_edition).size
