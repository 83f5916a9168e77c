"""Words the figures of an evaluation, so that the terminal and the page say the same."""

from collections.abc import Iterator

from rich.cells import cell_len

from ortgrad.tools.text import clip, count, some
from ortgrad.tools.train.scoring.scores import SHARES, Baseline, ClassScores, Scores

_TITLES = {"mean_f1": "mean F1", "mean_dice": "mean Dice", "mean_iou": "mean IoU"}
_NAME_WIDTH = 40
_MOST_PAIRS = 5


def title(figure: str) -> str:
    return _TITLES.get(figure, figure.replace("_", " "))


def amount(figure: str, value: float) -> str:
    return f"{value:.2%}" if figure in SHARES else f"{value:.4g}"


def phrase(scores: Scores, *figures: str) -> str:
    """Names the figures with their values, as in "accuracy 86.00%, mean F1 84.10%"."""
    return ", ".join(f"{title(name)} {amount(name, scores.figures[name])}" for name in figures)


def brief(scores: Scores) -> str:
    """Gives the figures that end an epoch's line."""
    if scores.masks:
        return phrase(scores, "mean_iou", "mean_dice", "pixel_accuracy")
    if scores.kind == "labels":
        return phrase(scores, "mean_f1", "accuracy")
    return phrase(scores, scores.headline)


def blind_answer(baseline: Baseline) -> str:
    figure = f"{title(baseline.figure)} {amount(baseline.figure, baseline.value)}"
    return f"always answering {baseline.answer} gives {figure}"


def at_chance(scores: Scores, noun: str = "example") -> str:
    """Says why a model counts as no better than chance, as the rest of a sentence."""
    assert scores.baseline is not None
    figure, blind = phrase(scores, scores.baseline.figure), blind_answer(scores.baseline)
    return f"it has {figure} on {count(scores.examples, noun)}, and {blind}"


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def class_heading(scores: Scores) -> tuple[str, ...]:
    if scores.masks:
        return "class", "IoU", "Dice", "precision", "recall", "pixels"
    return "class", "precision", "recall", "F1", "examples"


def class_row(scores: Scores, each: ClassScores) -> tuple[str, ...]:
    usual = (each.precision, each.recall)
    shares = (each.iou, each.f1, *usual) if scores.masks else (*usual, each.f1)
    return clip(each.name, _NAME_WIDTH), *map(share, shares), f"{each.actual:,}"


def occurring(scores: Scores) -> list[ClassScores]:
    """Returns the classes that the data holds or the model predicted."""
    return [each for each in scores.classes if each.actual or each.predicted]


def commonest_mistakes(scores: Scores) -> list[tuple[ClassScores, ClassScores, int]]:
    """Returns each actual class and other predicted class with their count, the largest first."""
    pairs = sorted(scores.confusion.items())
    mistakes = [(scores.classes[a], scores.classes[b], n) for (a, b), n in pairs if a != b]
    return sorted(mistakes, key=lambda each: (-each[2], each[0].actual))


def class_table(scores: Scores) -> Iterator[str]:
    """Yields the lines of a table with a row for each class that occurs."""
    rows = [class_heading(scores), *(class_row(scores, each) for each in occurring(scores))]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows if len(rows) > 1 else ():
        padded = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        yield "  ".join([name + " " * (widths[0] - cell_len(name)), *padded])


def terminal_lines(scores: Scores, data: str) -> Iterator[str]:
    """Yields what `ortgrad evaluate` prints."""
    yield from class_table(scores)
    pairs = [
        f"{clip(actual.name, _NAME_WIDTH)} for {clip(predicted.name, _NAME_WIDTH)} ({number:,})"
        for actual, predicted, number in commonest_mistakes(scores)
    ]
    if pairs:
        yield f"Mistook {some(pairs, _MOST_PAIRS)}."
    yield f"{count(scores.examples, 'example')} of {data}: {phrase(scores, *scores.figures)}"
