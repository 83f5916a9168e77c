"""Lists the cases that `ortgrad export` knows by name."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Callable, Iterator, Sequence

import onnx

from ortgrad.opset.core.errors import InputError
from ortgrad.opset.core.numerics import PRECISIONS
from ortgrad.opset.problems.problem import Problem
from ortgrad.opset.problems.strings import parse_problem
from ortgrad.tools.models.builtin import BUILTIN_MODELS


@dataclasses.dataclass(frozen=True)
class Case:
    summary: str
    source: Problem | Callable[[], onnx.ModelProto]


# A row holds sizes in channels-first order, and then the rest of the problem string. The channel
# counts are odd so that the kernels' vector tails are exercised.
_Row = tuple[dict[str, tuple[float, ...]], str]
_CONV: dict[str, _Row] = {
    "1d": ({"x": (2, 6, 19), "w": (10, 3, 4)}, ":pad=same_lower:dilation=2:group=2"),
    "2d": ({"x": (2, 19, 9, 11), "w": (21, 19, 3, 3)}, ":stride=2x1:pad=0x1x2x1"),
    "3d": ({"x": (2, 3, 5, 7, 6), "w": (9, 3, 2, 3, 3)}, ":stride=1x2x1:pad=1:mode=convolution"),
    "depthwise": ({"x": (2, 18, 9, 7), "w": (18, 1, 3, 3)}, ":pad=1:group=18"),
}
_NEAREST: dict[str, _Row] = {
    "1d": ({"x": (2, 5, 14), "y": (2, 5, 31)}, ":coord=align_corners:round=round_prefer_ceil"),
    "2d": ({"x": (2, 19, 5, 7), "scales": (1, 1, 2, 2)}, ":coord=asymmetric:round=floor"),
    "3d": ({"x": (2, 3, 4, 9, 5), "scales": (1, 1, 1.5, 0.75, 2.5)}, ""),
}
_BATCH_NORM: dict[str, _Row] = {
    "0d": ({"x": (23, 19)}, ":training"),
    "1d": ({"x": (3, 19, 11)}, ":training"),
    "2d": ({"x": (2, 19, 7, 9)}, ":training"),
    "3d": ({"x": (2, 5, 3, 7, 6)}, ":training"),
    "frozen": ({"x": (2, 19, 7, 9)}, ""),
}
_ROWS = {
    "fprop": _CONV,
    "dgrad": _CONV,
    "wgrad": _CONV,
    "nearest": _NEAREST,
    "nearest_grad": _NEAREST,
    "batch_norm": _BATCH_NORM,
    "batch_norm_grad": _BATCH_NORM,
}
_FIXED_POINTS = {
    "fixed_all_ones": "wgrad:fp32:nchw:x=128x128x14x14:w=256x128x3x3:data=ones",
    "fixed_strided_nhwc": "fprop:fp32:nhwc:x=1x23x56x98:w=128x3x3x98:stride=3:pad=4x5",
}


def _problems() -> Iterator[tuple[str, str]]:
    for word, rows in _ROWS.items():
        for precision in PRECISIONS:
            for layout in ("nchw", "nhwc"):
                # A nearest operator has no layout: only the order of its sizes changes.
                head = f"{word}:{precision}" + ("" if rows is _NEAREST else f":{layout}")
                for row, (lists, rest) in rows.items():
                    fields = "".join(f":{key}={_in(layout, each)}" for key, each in lists.items())
                    if word in ("fprop", "dgrad") and row == "2d":
                        rest += ":bias" if precision == "fp32" else ":wtype=fp32:bias=fp32"
                    yield f"{word}_{precision}_{layout}_{row}", head + fields + rest
    yield from _FIXED_POINTS.items()


def _in(layout: str, sizes: Sequence[float]) -> str:
    """Formats channels-first sizes for a problem string in the given layout."""
    return "x".join(map(str, sizes if layout == "nchw" else (sizes[0], *sizes[2:], sizes[1])))


def all_cases() -> dict[str, Case]:
    problems = {name: Case(text, parse_problem(text)) for name, text in _problems()}
    networks = {name: Case("a built-in network", build) for name, build in BUILTIN_MODELS.items()}
    return problems | networks


def select_cases(names: Sequence[str]) -> dict[str, Case]:
    """Returns the cases that `names` ask for, or all cases if there are no names.

    A name is that of a case, a shell pattern over such names, or a problem string.
    """
    known = all_cases()
    chosen = {}
    for name in names or known:
        if ":" in name:
            chosen[name] = Case(name, parse_problem(name))
            continue
        matches = [name] if name in known else fnmatch.filter(known, name)
        if not matches:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else "`ortgrad export --list` shows them"
            raise InputError(f"no case is named {name!r}; {hint}")
        chosen.update({match: known[match] for match in matches})
    return chosen
