"""Renders predictions and scores as strict JSON.

The fields are spelled out here, so that a change to `Scores` cannot alter the format.
"""

import json
from collections.abc import Callable, Mapping

import ortgrad
from ortgrad.tools.report.json_report import json_number
from ortgrad.tools.train.scoring.scores import ClassScores, Mistake, Scores

VERSION = 1
MOST_CLASSES_IN_MATRIX = 1024


def document(fields: Mapping[str, object]) -> str:
    """Returns a JSON object with the format's version, and a line for each item of a list."""
    lines = []
    for key, value in {"version": VERSION, "ortgrad": ortgrad.__version__, **fields}.items():
        if isinstance(value, list) and value:
            items = ",\n".join(f"    {line(item)}" for item in value)
            lines.append(f'  "{key}": [\n{items}\n  ]')
        else:
            lines.append(f'  "{key}": {line(value)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def line(value: object) -> str:
    return json.dumps(value, allow_nan=False)


def figures(scores: Scores) -> dict[str, object]:
    return {name: json_number(value) for name, value in scores.figures.items()}


def class_fields(scores: Scores, each: ClassScores) -> dict[str, object]:
    overlap = {"dice": each.f1, "iou": each.iou} if scores.masks else {}
    return {
        "class": each.name,
        "count": each.actual,
        "predicted": each.predicted,
        "precision": each.precision,
        "recall": each.recall,
        "f1": each.f1,
        **overlap,
    }


def evaluation_fields(scores: Scores, name_of: Callable[[int], str]) -> dict[str, object]:
    """Returns the fields of `ortgrad evaluate`. `name_of` names an example by its number."""
    baseline = scores.baseline
    return {
        "kind": scores.kind,
        "masks": scores.masks,
        "examples": scores.examples,
        **figures(scores),
        "baseline": baseline
        and {baseline.figure: json_number(baseline.value), "beaten": baseline.beaten},
        "classes": [class_fields(scores, each) for each in scores.classes],
        "confusion": _matrix(scores),
        "worst": [_mistake(scores, each, name_of(each.index)) for each in scores.worst],
    }


def _matrix(scores: Scores) -> list[list[int]] | None:
    numbers = range(len(scores.classes))
    if not scores.confusion or len(numbers) > MOST_CLASSES_IN_MATRIX:
        return None
    return [[scores.confusion.get((actual, other), 0) for other in numbers] for actual in numbers]


def _mistake(scores: Scores, mistake: Mistake, name: str) -> dict[str, object]:
    fields: dict[str, object] = {"example": name, "error": json_number(mistake.error)}
    if mistake.probability is not None:
        fields["class"] = scores.classes[int(mistake.actual)].name
        fields["predicted"] = scores.classes[int(mistake.predicted)].name
        fields["probability"] = json_number(mistake.probability)
    return fields
