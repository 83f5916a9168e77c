"""Draws each node's error over its bound, in graph order, as SVG."""

import itertools
import math
from collections.abc import Sequence

from ortgrad.tools.report import NodeResult, wording
from ortgrad.tools.text import clip, markup

_WIDTH, _HEIGHT = 960, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 940, 28, 222
_MOST_BARS = 300
_MOST_TICKS = 16
_WIDEST_BAR = 24
_SHORTEST_BAR = 3  # Even an exact result gets a bar that shows.
_LOWEST_DECADE, _HIGHEST_DECADE = -3, 6


def ratio_chart(nodes: Sequence[NodeResult]) -> str:
    if not nodes:
        return ""
    finite = [node.ratio for node in nodes if node.ratio and math.isfinite(node.ratio)]
    top = min(math.ceil(math.log10(max([*finite, 10]))), _HIGHEST_DECADE)
    size = math.ceil(len(nodes) / _MOST_BARS)
    starts = range(0, len(nodes), size)
    pitch = (_RIGHT - _LEFT) / len(starts)
    shapes = [_grid_line(decade, top) for decade in range(_LOWEST_DECADE, top + 1)]
    named = False
    for bar, start in enumerate(starts):
        group, x = nodes[start : start + size], _LEFT + (bar + 0.5) * pitch
        unchecked = [node for node in group if node.verdict == "unchecked"]
        checked = [node for node in group if node.verdict != "unchecked"]
        for kind in filter(None, (unchecked, checked)):
            shapes.append(_bar(max(kind, key=wording.severity), x, pitch, top))
        failed = next((node for node in group if node.verdict == "fail"), None)
        if failed and not named:
            shapes.append(_pointer(failed.name, x))
            named = True
    for number in _ticks(len(nodes)):
        x = _LEFT + (number - 0.5) * pitch / size
        shapes.append(_text(x, _BOTTOM + 18, "middle", str(number)))
    bound = _level(1, top)
    shapes.append(f'<path class="bound" d="M{_LEFT} {bound:.1f}H{_RIGHT}"/>')
    each = "A bar for each node" if size == 1 else f"Each bar is the worst of {size} nodes"
    return (
        f'<p class="quiet">{each}, on a log scale; up to 1 passes, and grey is unchecked. In bf16 '
        "and fp16 the final rounding alone takes nearly all of a bound.</p>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error over bound by node">'
        f"{''.join(shapes)}</svg>"
    )


def _ticks(count: int) -> range:
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if count <= _MOST_TICKS * step)
    return range(step, count + 1, step)


def _level(ratio: float, top: int) -> float:
    """Returns the y coordinate of a ratio, on a log scale that ends at the decade `top`."""
    decade = min(math.log10(max(ratio, 10.0**_LOWEST_DECADE)), top)
    return _BOTTOM - (_BOTTOM - _TOP) * (decade - _LOWEST_DECADE) / (top - _LOWEST_DECADE)


def _grid_line(decade: int, top: int) -> str:
    y = _level(10.0**decade, top)
    label = "bound" if decade == 0 else f"{10.0**decade:g}" if decade < 4 else f"1e{decade}"
    return f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}"/>{_text(_LEFT - 8, y + 4, "end", label)}'


def _bar(node: NodeResult, x: float, pitch: float, top: int) -> str:
    ratio = wording.largest([node.ratio])
    if ratio is None:
        ratio = math.inf if node.verdict == "fail" else 0
    height = max(_BOTTOM - _level(ratio, top), _SHORTEST_BAR)
    if node.verdict == "unchecked":
        height = _BOTTOM - _TOP
    width = min(0.8 * pitch, _WIDEST_BAR)
    hint = markup(f"{clip(node.name, 80)}: {node.verdict} {wording.ratio_text(node.ratio)}")
    return (
        f'<rect class="{node.verdict}" x="{x - width / 2:.1f}" y="{_BOTTOM - height:.1f}" '
        f'width="{width:.1f}" height="{height:.1f}"><title>{hint}</title></rect>'
    )


def _pointer(name: str, x: float) -> str:
    side, anchor = (1, "start") if x < _WIDTH / 2 else (-1, "end")
    arrow = f'<path d="M{x:.1f} {_TOP - 5}l-5 -10h10z"/>'
    return f'<g class="fail">{arrow}{_text(x + 10 * side, _TOP - 6, anchor, clip(name, 60))}</g>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{markup(text)}</text>'
