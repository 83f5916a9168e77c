"""Lists the standard problems of `ortgrad bench`, and selects among them by name."""

import difflib
import fnmatch
from collections.abc import Iterable

from ortgrad.opset.core.errors import InputError

_CONVOLUTIONS = {
    "ck": "x=128x128x14x14:w=256x128x3x3",
    "cutlass": "x=1x98x23x56:w=128x98x3x3:stride=3:pad=4x5",
    "stem": "x=16x3x224x224:w=64x3x7x7:stride=2:pad=3",
    "res56": "x=16x64x56x56:w=64x64x3x3:pad=1",
    "res28": "x=16x128x28x28:w=128x128x3x3:pad=1",
    "res14": "x=16x256x14x14:w=256x256x3x3:pad=1",
    "res7": "x=16x512x7x7:w=512x512x3x3:pad=1",
    "down": "x=16x64x56x56:w=128x64x3x3:stride=2:pad=1",
    "point": "x=16x256x56x56:w=64x256x1x1",
    "depth": "x=16x144x56x56:w=144x1x3x3:pad=1:group=144",
    "volume": "x=2x32x32x32x32:w=32x32x3x3x3:pad=1",
    "audio": "x=16x256x1000:w=256x256x5:pad=2",
}
_AS_PYTORCH = "coord=asymmetric:round=floor"
_RESIZES = {
    "double16": f"x=16x256x16x16:y=16x256x32x32:{_AS_PYTORCH}",
    "double64": f"x=8x256x64x64:y=8x256x128x128:{_AS_PYTORCH}",
    "uneven64": f"x=8x256x64x64:y=8x256x96x96:{_AS_PYTORCH}",
}
_BATCH_NORMS = {
    "norm56": "x=32x64x56x56:training",
    "norm7": "x=32x512x7x7:training",
    "norm3d": "x=2x32x32x32x32:training",
}
_FAMILIES = {
    "fprop": _CONVOLUTIONS,
    "dgrad": _CONVOLUTIONS,
    "wgrad": _CONVOLUTIONS,
    "nearest_grad": _RESIZES,
    "batch_norm": _BATCH_NORMS,
    "batch_norm_grad": _BATCH_NORMS,
}


def standard_problems(precision: str) -> dict[str, str]:
    """Returns the problem strings in NCHW, under names such as `wgrad/res56`."""
    return {
        f"{family}/{name}": f"{family}:{precision}:{fields}:data=normal"
        for family, problems in _FAMILIES.items()
        for name, fields in problems.items()
    }


def select(words: Iterable[str], precision: str) -> dict[str, str]:
    """Returns problem strings by name. Each word is a problem string, or a pattern of names."""
    chosen: dict[str, str] = {}
    for word in words:
        chosen |= {word: word} if ":" in word else _matching(word, precision)
    return chosen


def _matching(pattern: str, precision: str) -> dict[str, str]:
    """Returns the standard problems whose name, or either half of it, matches the pattern."""
    problems = standard_problems(precision)
    words = {name: [name, *name.split("/")] for name in problems}
    chosen = {name: text for name, text in problems.items() if fnmatch.filter(words[name], pattern)}
    if not chosen:
        close = difflib.get_close_matches(pattern, set().union(*words.values()), n=1)
        hint = f"did you mean {close[0]}?" if close else "`ortgrad bench --list` shows the names"
        raise InputError(f"{pattern!r} is no file, problem string or name; {hint}")
    return chosen
