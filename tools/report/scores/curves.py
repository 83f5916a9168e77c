"""Draws the course of a training run as SVG line charts, from the entries of its log."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ortgrad.tools.report.scores import wording
from ortgrad.tools.train.scoring.scores import SHARES

Entry = Mapping[str, Any]
_Points = list[tuple[float, float]]

_WIDTH, _HEIGHT = 400, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 386, 10, 194
_MOST_POINTS, _MOST_DOTS, _MOST_TICKS = 150, 40, 5
_LOG_SPAN = 100  # Values that span more than this factor get a log scale.
_LEAST_SPAN = 0.1
_COLOURS = ("second", "first", "third")


def curves(entries: Sequence[Entry], kept: int, validation: str) -> str:
    """Charts the loss, and beside it the validation's figures or else the learning rate.

    `kept` is the step whose weights were written, which is marked unless it is the last.
    `validation` names the curve of the validation's loss.
    """
    steps = [entry for entry in entries if entry["event"] == "step"]
    if not steps:
        return ""
    checks = [
        {"step": entry["step"], **entry["validation"]}
        for entry in entries
        if entry.get("validation")
    ]
    last = steps[-1]["step"]
    marked = None if kept == last else kept
    losses = {validation: _points(checks, "loss"), "training": _points(steps, "loss")}
    shares = [name for name in (checks[0] if checks else ()) if name in SHARES]
    if shares:
        series = {wording.title(name): _points(checks, name) for name in shares}
        beside = _chart("Validation", series, last, marked, percent=True)
    else:
        beside = _chart("Learning rate", {"": [], "rate": _points(steps, "lr")}, last, marked)
    return f'<div class="charts">{_chart("Loss", losses, last, marked, may_log=True)}{beside}</div>'


def _points(entries: Sequence[Entry], field: str) -> _Points:
    """Returns the finite values of a field by step. Neighbours are averaged if there are many."""
    pairs = np.array([(e["step"], float(e[field])) for e in entries if e[field] is not None])
    pairs = pairs[np.isfinite(pairs).all(-1)] if len(pairs) else pairs
    parts = np.array_split(pairs, min(len(pairs), _MOST_POINTS)) if len(pairs) else []
    return [tuple(part.mean(0).tolist()) for part in parts]


def _chart(
    title: str,
    series: Mapping[str, _Points],
    last: int,
    marked: int | None,
    *,
    percent: bool = False,
    may_log: bool = False,
) -> str:
    values = [value for points in series.values() for _, value in points]
    if not values:
        return ""
    logarithmic = may_log and 0 < min(values) < max(values) / _LOG_SPAN
    scale: Callable[[float], float] = math.log10 if logarithmic else float
    low, high = scale(min(values)), scale(max(values))
    if percent:  # A narrower range would make noise look like progress.
        low, high = max(min(low, high - _LEAST_SPAN), 0), max(high, _LEAST_SPAN)
    ticks = _ticks(low if logarithmic or percent else min(low, 0), high, logarithmic)

    def x_of(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / last

    def y_of(level: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (level - ticks[0]) / (ticks[-1] - ticks[0])

    shapes = []
    for tick in ticks:
        label = f"{100 * tick:g}%" if percent else f"{10**tick if logarithmic else tick:g}"
        shapes.append(f'<path d="M{_LEFT} {y_of(tick):.1f}H{_RIGHT}"/>')
        shapes.append(_text(_LEFT - 6, y_of(tick) + 4, "end", label))
    for tick in (tick for tick in _ticks(0, last, True) if tick <= last):
        shapes.append(_text(x_of(tick), _BOTTOM + 16, "middle", f"{tick:,.0f}"))
    shapes.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", "step"))
    if marked is not None:
        shapes.append(f'<path class="bound" d="M{x_of(marked):.1f} {_TOP}V{_BOTTOM}"/>')
    drawn = [each for each in zip(series, series.values(), _COLOURS, strict=False) if each[1]]
    for _, points, colour in reversed(drawn):
        shapes.append(_line([(x_of(x), y_of(scale(y))) for x, y in points], colour))
    keys = [f'<span><i class="{colour}"></i>{name}</span>' for name, _, colour in drawn]
    keys += [] if marked is None else ["<span>┊ kept</span>"]
    name = f"{title}{', on a log scale' if logarithmic else ''}"
    return (
        f'<figure><figcaption class="legend"><b>{name}</b>{"".join(keys)}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name} by step">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Returns at least two round numbers that span a range, and only integers if `whole`."""
    span = high - low or 1.0
    first = math.floor(math.log10(span / _MOST_TICKS))
    powers = itertools.count(max(first, 0) if whole else first)
    sizes = (digit * 10.0**power for power in powers for digit in (1, 2, 5))
    size = next(size for size in sizes if span <= _MOST_TICKS * size)
    start = math.floor(low / size)
    return [n * size for n in range(start, max(math.ceil(high / size - 1e-9), start + 1) + 1)]


def _line(points: _Points, colour: str) -> str:
    corners = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    dotted = points if len(points) <= _MOST_DOTS else []
    dots = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.2"/>' for x, y in dotted)
    return f'<g class="{colour}"><polyline points="{corners}"/>{dots}</g>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
