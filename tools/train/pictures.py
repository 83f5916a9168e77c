"""Brings a picture of any size, depth and colour mode to the form that a model's input takes."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.memory import require_memory
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.text import count

Size = tuple[int, int]  # Height and width.

_DEEP_WHITE = np.iinfo(np.uint16).max
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, which Pillow uses too.
_MOST_CHANNELS = 4
# Each value needs this much memory, since up to four float32 copies exist at once.
_WORKING_BYTES = 16


@dataclasses.dataclass(frozen=True)
class PictureFormat:
    channels: int
    size: Size
    channels_last: bool
    normalize: tuple[tuple[float, ...], tuple[float, ...]] | None

    def __post_init__(self) -> None:
        self.require_room(1)
        for values in self.normalize or ():
            has = f"the model takes {self.channels} channel(s)"
            fits = len(values) in (1, self.channels)
            require(fits, f"--normalize gives {len(values)} values, but {has}")

    def require_room(self, pictures: int) -> None:
        what = "preparing {} of {}x{}".format(count(pictures, "picture"), *self.size)
        require_memory(what, _WORKING_BYTES * pictures * self.channels * math.prod(self.size))

    def batch(self, pictures: Array) -> Array:
        """Converts [N, H, W, C] pictures to float32 in the model's size and layout."""
        if pictures.shape[1:3] != self.size:
            pictures = np.stack([_resized(each, self.size) for each in pictures])
        pixels = _with_channels(_scaled(pictures), self.channels)
        if self.normalize is not None:
            mean, std = (np.array(values, np.float32) for values in self.normalize)
            pixels = (pixels - mean) / std
        return pixels if self.channels_last else pixels.transpose(0, 3, 1, 2)

    def decoded(self, image: Image.Image) -> Array:
        """Returns a picture as [H, W, C] in uint16, which holds 8-bit pixels exactly."""
        if image.mode == "F" or image.mode.startswith("I"):
            white, pixels = 1 if image.mode == "F" else _DEEP_WHITE, np.asarray(image)
            inside = pixels.min() >= 0 and pixels.max() <= white
            require(inside, f"its values are not all from 0 to {white}")
            unit = _resized(pixels[..., None].astype(np.float32) / white, self.size)
        else:
            unit = _scaled(_resized(np.atleast_3d(_opaque(image)), self.size))
        return np.asarray(np.rint(_with_channels(unit, self.channels) * _DEEP_WHITE), np.uint16)

    def to_json(self) -> dict[str, Any]:
        mean, std = self.normalize or ((0,), (1,))
        return {"size": self.size, "mean": mean, "std": std}


def as_pictures(array: Array, channels: int, channels_last: bool) -> Array:
    """Returns a view of the array as [N, H, W, C].

    If the array could be in either layout, the model's layout is assumed.
    """
    shape = list(array.shape)
    if array.ndim == 3:
        array = array[..., None]
        axes = [3]
    else:
        shapes = "[N, H, W], [N, H, W, C] or [N, C, H, W]"
        require(array.ndim == 4, f"pictures must have shape {shapes}, not {shape}")
        axes = [3, 1] if channels_last else [1, 3]
    exact = [axis for axis in axes if array.shape[axis] == channels]
    close = [axis for axis in axes if array.shape[axis] <= _MOST_CHANNELS and channels in (1, 3)]
    has = f"the pictures have shape {shape}"
    require(bool(exact or close), f"the model takes {channels} channel(s), but {has}")
    return np.moveaxis(array, (exact or close)[0], 3)


def _opaque(image: Image.Image) -> Array:
    """Returns grey or RGB pixels, with a white background behind any transparency."""
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def _scaled(pixels: Array) -> Array:
    wide = pixels.astype(np.float32)
    return wide / np.iinfo(pixels.dtype).max if pixels.dtype in (np.uint8, np.uint16) else wide


def _resized(picture: Array, size: Size) -> Array:
    """Resizes with Pillow's bilinear filter, so that whoever serves the model can do the same."""
    if picture.shape[:2] == size:
        return picture
    source = picture if picture.dtype == np.uint8 else _scaled(picture)
    planes = (Image.fromarray(plane) for plane in np.moveaxis(source, 2, 0))
    resized = (plane.resize(size[::-1], Image.Resampling.BILINEAR) for plane in planes)
    return np.dstack([np.asarray(plane) for plane in resized])


def _with_channels(pixels: Array, channels: int) -> Array:
    """Converts grey or RGB pixels, with or without alpha, to the wanted number of channels."""
    if pixels.shape[-1] == channels:
        return pixels
    if pixels.shape[-1] % 2 == 0:
        alpha = pixels[..., -1:]
        usable = bool(((alpha >= 0) & (alpha <= 1)).all())
        require(usable, "pictures with transparency must be uint8, uint16, or from 0 to 1")
        pixels = pixels[..., :-1] * alpha + (1 - alpha)
    if pixels.shape[-1] > channels:
        return np.asarray((pixels * _LUMA).sum(-1, keepdims=True))
    return pixels.repeat(channels // pixels.shape[-1], -1)
