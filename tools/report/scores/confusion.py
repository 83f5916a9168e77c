"""Draws a confusion matrix: as a table for a few classes, and as a heat map for many."""

import math

import numpy as np
from PIL import Image

from ortgrad.tools.report.page import table
from ortgrad.tools.report.scores import wording
from ortgrad.tools.report.scores.gallery import embedded
from ortgrad.tools.text import clip, markup
from ortgrad.tools.train.scoring.scores import Scores

MOST_IN_TABLE = 24
_MOST_CELLS, _MOST_PAIRS, _NAME_WIDTH = 126, 15, 24
_LONGEST_UPRIGHT = 3  # Longer names are turned on their side above their columns.
_RIGHT, _WRONG = (74, 139, 216), (226, 80, 60)
# The opacity of a cell rises from the faintest to the strongest with its share of the row. The
# cells are translucent so that they suit a light page and a dark one.
_FAINTEST, _STRONGEST = 0.08, 0.7


def confusion_matrix(scores: Scores) -> str:
    if not scores.confusion:
        return ""
    numbers = sorted({number for pair in scores.confusion for number in pair})
    if len(numbers) <= MOST_IN_TABLE:
        return _table(scores, numbers)
    return _heat_map(scores, numbers) + _pairs(scores)


def _table(scores: Scores, numbers: list[int]) -> str:
    names = [markup(clip(scores.classes[number].name, _NAME_WIDTH)) for number in numbers]
    rows = (
        f"<tr><th>{name}" + "".join(_cell(scores, actual, other) for other in numbers) + "\n"
        for actual, name in zip(numbers, names, strict=True)
    )
    upright = max(map(len, names)) <= _LONGEST_UPRIGHT
    heading = ["", *(name if upright else f"<span>{name}</span>" for name in names)]
    cells = "percentages of its pixels" if scores.masks else "numbers of examples"
    return (
        f'<p class="quiet">Each row is an actual class, and each column a predicted one. The cells '
        f"are {cells}.</p>"
    ) + table("confusion", heading, rows)


def _cell(scores: Scores, actual: int, predicted: int) -> str:
    number = scores.confusion.get((actual, predicted), 0)
    if not number:
        return "<td>"
    share = number / scores.classes[actual].actual
    red, green, blue = _RIGHT if actual == predicted else _WRONG
    opacity = _FAINTEST + (_STRONGEST - _FAINTEST) * math.sqrt(share)
    text = f"{100 * share:.1f}" if scores.masks else f"{number:,}"
    return f'<td style="background:rgba({red},{green},{blue},{opacity:.2f})">{text}'


def _heat_map(scores: Scores, numbers: list[int]) -> str:
    """Draws a cell for each block of classes, in the colour of the block's largest share."""
    block = math.ceil(len(numbers) / _MOST_CELLS)
    places = {number: place // block for place, number in enumerate(numbers)}
    side = places[numbers[-1]] + 1
    shares = np.zeros((2, side, side))
    for (actual, predicted), number in scores.confusion.items():
        cell = int(actual != predicted), places[actual], places[predicted]
        shares[cell] = max(shares[cell], number / scores.classes[actual].actual)
    largest = shares.max(0)
    opacity = np.where(largest > 0, 0.25 + 0.75 * np.sqrt(largest), 0)
    pixels = np.dstack([np.array([_RIGHT, _WRONG])[shares.argmax(0)], 255 * opacity])
    image = embedded(Image.fromarray(pixels.astype(np.uint8)), "Confusion matrix")
    each = (
        "" if block == 1 else f" Each cell shows the strongest pair of {block} by {block} classes."
    )
    return (
        f'<p class="quiet">The {len(numbers):,} classes run in order: actual ones down, and '
        f"predicted ones across. Blue is right and red is wrong.{each}</p>"
        f'<img class="heat" {image}>'
    )


def _pairs(scores: Scores) -> str:
    rows = [
        f"<tr><td>{markup(clip(actual.name, 2 * _NAME_WIDTH))}"
        f"<td>{markup(clip(predicted.name, 2 * _NAME_WIDTH))}"
        f"<td>{number:,}<td>{wording.share(number / actual.actual)}\n"
        for actual, predicted, number in wording.commonest_mistakes(scores)[:_MOST_PAIRS]
    ]
    heading = ("class", "mistaken for", "pixels" if scores.masks else "examples", "of the class")
    return table("pairs", heading, rows) if rows else ""
