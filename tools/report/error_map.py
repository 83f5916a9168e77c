"""Draws heat maps of where the error lies, for a tensor of any rank and size.

Every cell shows the worst element behind it, so one bad element in millions still shows.
"""

import base64
import itertools
import math
import struct
import sys
import zlib

import numpy as np

from ortgrad.opset.core.numerics import Array
from ortgrad.tools.text import count, markup, some

# Each edge is the largest ratio of one shade. The last shade has no edge, and also takes NaN.
_EDGES = (0.5, 1, 10, 100, sys.float_info.max)
_SHADES = {
    "up to 0.5": "e8eef5",
    "up to 1": "c3d5ea",
    "up to 10": "f6a340",
    "up to 100": "dd4b2b",
    "more": "8f1220",
    "infinite: NaN, Inf, or a copy that differs": "2b0a4d",
}
_FIRST_BAD_SHADE = _EDGES.index(1) + 1
_MAP_CELLS, _STRIP_CELLS = 96, 256
_MAP_PIXELS, _THINNEST_MAP = 272, 64
_MOST_RANGES = 6


def error_map(name: str, ratios: Array) -> str:
    """Returns HTML with a map for each pair of neighbouring axes, and a strip for each axis."""
    if ratios.size == 0:
        return ""
    shades: Array = np.zeros(ratios.shape or (1,), np.uint8)
    for edge in _EDGES:
        shades += ~(ratios <= np.float64(edge))
    axes = [axis for axis, size in enumerate(shades.shape) if size > 1] or [0]
    bad = int(np.count_nonzero(shades >= _FIRST_BAD_SHADE))
    legend = (
        f'<span><i style="background:#{rgb}"></i>{text}</span>' for text, rgb in _SHADES.items()
    )
    maps = "".join(_map(shades, *pair) for pair in itertools.pairwise(axes))
    return (
        f"<p><code>{markup(name)}</code> has shape {list(ratios.shape)}. Beyond the bound: "
        f"{bad:,} of {count(ratios.size, 'element')}. "
        '<br><span class="quiet">Each cell shows the worst element over the other axes.</span></p>'
        f'<p class="legend"><span>error/bound</span>{"".join(legend)}</p>'
        f'<div class="maps">{maps}</div>'
        f'<div class="strips">{"".join(_strip(shades, axis) for axis in axes)}</div>'
    )


def _map(shades: Array, down: int, across: int) -> str:
    plane = _project(shades, down, across)
    height, width = (
        max(round(_MAP_PIXELS * size / max(plane.shape)), _THINNEST_MAP) for size in plane.shape
    )
    caption = f"↓ axis {down} ({plane.shape[0]:,}) → axis {across} ({plane.shape[1]:,})"
    image = _image(_shrink(plane, _MAP_CELLS), caption)
    sized = f'<img {image} width="{width}" height="{height}">'
    return f"<figure><figcaption>{caption}</figcaption>{sized}</figure>"


def _strip(shades: Array, axis: int) -> str:
    line = _project(shades, axis)
    label = f"axis {axis} ({line.size:,})"
    image = _image(_shrink(line[None], _STRIP_CELLS), label)
    return f"<span>{label}</span><img {image}><span>{_places(line >= _FIRST_BAD_SHADE)}</span>"


def _places(bad: Array) -> str:
    """Says in words which ranges of an axis hold wrong elements."""
    if bad.all():
        return "wrong all along"
    runs = np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2)
    ranges = [f"{start}" if stop == start + 1 else f"{start} to {stop - 1}" for start, stop in runs]
    return f"wrong at {some(ranges, _MOST_RANGES)}" if ranges else "within bounds"


def _project(shades: Array, *kept: int) -> Array:
    return np.asarray(shades.max(tuple(axis for axis in range(shades.ndim) if axis not in kept)))


def _shrink(plane: Array, most: int) -> Array:
    """Max-pools a plane down to at most `most` cells along each axis."""
    for axis, size in enumerate(plane.shape):
        plane = np.maximum.reduceat(plane, range(0, size, math.ceil(size / most)), axis)
    return plane


def _image(plane: Array, description: str) -> str:
    """Returns the attributes of an `img` that holds a palette PNG, with a pixel for each cell."""
    height, width = plane.shape
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0),
        b"PLTE" + bytes.fromhex("".join(_SHADES.values())),
        b"IDAT" + zlib.compress(np.pad(plane, ((0, 0), (1, 0))).tobytes()),  # Filter 0 on each row.
        b"IEND",
    )
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
    return f'alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}"'
