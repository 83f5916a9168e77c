"""Shows the examples that a model did worst on, as pictures where they are pictures."""

import base64
import colorsys
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from ortgrad.opset.core.numerics import Array
from ortgrad.tools.data.examples import Examples
from ortgrad.tools.text import clip, markup, some
from ortgrad.tools.train.scoring.scores import Mistake, Scores

_LONGEST_SIDE, _NAME_WIDTH, _MOST_LISTED, _MOST_KEYS = 192, 48, 4, 40
_BACKGROUND, _IGNORED = (38, 44, 54), (236, 236, 236)
_GOLDEN_TURN = 0.381966  # Hues that are this far apart stay distinct for longest.


def gallery(scores: Scores, examples: Examples) -> str:
    if not scores.worst:
        return ""
    cards, drawn, triples = [], set[int](), False
    for mistake in scores.worst:
        name, picture = examples.name(mistake.index), examples.picture(mistake.index)
        images = [] if picture is None else [embedded(_shrunk(picture), "example")]
        for role, array in (("actual", mistake.actual), ("predicted", mistake.predicted)):
            if (mask := _mask(scores, array)) is not None:
                drawn.update(np.unique(mask).tolist())
                images.append(embedded(_painted(mask), role))
            elif scores.kind == "values" and array.ndim == 3 and len(array) in (1, 3):
                images.append(embedded(_shrunk(_stretched(array, mistake.actual)), role))
        triples |= len(images) > 1
        caption = "<br>".join([*_caption(scores, mistake), markup(clip(name, _NAME_WIDTH))])
        row = "".join(f"<img {image}>" for image in images)
        cards.append(f"<figure><div>{row}</div><figcaption>{caption}</figcaption></figure>\n")
    order = "Each prediction is on the right, beside its target."
    note = f'<p class="quiet">{order}</p>{_legend(scores, drawn)}' if triples else ""
    return f'{note}<div class="gallery{" triples" * triples}">{"".join(cards)}</div>'


def embedded(image: Image.Image, description: str) -> str:
    """Returns the attributes of an `img` that holds the image as a PNG."""
    file = io.BytesIO()
    image.save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return f'alt="{description}" src="data:image/png;base64,{data}"'


def _caption(scores: Scores, mistake: Mistake) -> Iterator[str]:
    if scores.masks:
        yield f"<b>mean IoU {1 - mistake.error:.1%}</b>"
    elif scores.kind == "values" and mistake.actual.size > _MOST_LISTED:
        yield f"<b>mse {mistake.error:.4g}</b>"
    else:
        actual, predicted = (_answer(scores, each) for each in (mistake.actual, mistake.predicted))
        sure = "" if mistake.probability is None else f", {mistake.probability:.0%}"
        wrong = not np.array_equal(mistake.actual, mistake.predicted)
        yield f"<b>{actual}</b>"
        yield f'<span class="wrong">taken for {predicted}{sure}</span>' if wrong else f"right{sure}"


def _answer(scores: Scores, array: Array) -> str:
    if scores.kind == "values":
        return ", ".join(f"{value:.4g}" for value in array.ravel().tolist())
    numbers = np.flatnonzero(array) if scores.kind == "labels" else [int(array)]
    names = [clip(scores.classes[number].name, _NAME_WIDTH) for number in numbers]
    return markup(some(names, _MOST_LISTED) or "nothing")


def _mask(scores: Scores, array: Array) -> Array | None:
    """Returns a number for the colour of each pixel, or None if the array is no mask.

    Labels are numbered from 1, so that 0 stands for none. Where several apply, the last shows.
    """
    if scores.kind == "labels" and array.ndim == 3:
        return np.asarray((array * np.arange(1, len(array) + 1)[:, None, None]).max(0))
    return array if scores.kind == "classes" and array.ndim == 2 else None


def class_colour(number: int) -> tuple[int, ...]:
    if number <= 0:
        return _IGNORED if number else _BACKGROUND
    hue = (0.09 + (number - 1) * _GOLDEN_TURN) % 1
    return tuple(
        round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.72, 0.94 - number % 3 / 12)
    )


def _painted(mask: Array) -> Image.Image:
    numbers, places = np.unique(mask, return_inverse=True)
    palette = np.array([class_colour(number) for number in numbers.tolist()], np.uint8)
    return _shrunk(Image.fromarray(palette[places.reshape(mask.shape)]), Image.Resampling.NEAREST)


def _shrunk(
    image: Image.Image, resampling: Image.Resampling = Image.Resampling.BILINEAR
) -> Image.Image:
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), resampling)
    return image


def _stretched(values: Array, target: Array) -> Image.Image:
    """Turns [C, H, W] values into a picture, on a scale that runs over the target's range."""
    low, high = float(target.min()), float(target.max())
    unit = np.nan_to_num((values.astype(np.float64) - low) / (high - low or 1)).clip(0, 1)
    pixels = np.rint(255 * unit).astype(np.uint8)
    return Image.fromarray(np.dstack(list(pixels)) if len(pixels) == 3 else pixels[0])


def _legend(scores: Scores, numbers: set[int]) -> str:
    names = ["none"] * (scores.kind == "labels") + [each.name for each in scores.classes]
    keys = (
        f'<span><i style="background:rgb{class_colour(number)};outline:1px solid var(--frame)"></i>'
        f"{markup(clip(names[number], _NAME_WIDTH)) if number >= 0 else 'ignored'}</span>"
        for number in sorted(numbers)[:_MOST_KEYS]
    )
    return f'<p class="legend">{"".join(keys)}</p>' if numbers else ""
