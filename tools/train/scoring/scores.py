"""Holds the figures that a model earned on a set of examples."""

import dataclasses
from collections.abc import Mapping

from ortgrad.opset.core.numerics import Array
from ortgrad.tools.train.scoring.readout import Kind


@dataclasses.dataclass(frozen=True)
class ClassScores:
    """Counts the examples or pixels of one class. A share of none is None."""

    name: str
    hits: int
    actual: int
    predicted: int

    @property
    def precision(self) -> float | None:
        return _share(self.hits, self.predicted)

    @property
    def recall(self) -> float | None:
        return _share(self.hits, self.actual)

    @property
    def f1(self) -> float | None:
        """The harmonic mean of precision and recall, which for masks is called Dice."""
        return _share(2 * self.hits, self.actual + self.predicted)

    @property
    def iou(self) -> float | None:
        return _share(self.hits, self.actual + self.predicted - self.hits)


@dataclasses.dataclass(frozen=True, eq=False)
class Mistake:
    """Describes one of the examples that the model did worst on.

    `error` ranks them: it is the loss, or for masks 1 less the mean IoU. `actual` and `predicted`
    hold class numbers for "classes", booleans as [C, ...] for "labels", and otherwise values.
    In a mask of `actual` classes, -1 marks the pixels that do not count.
    """

    index: int
    error: float
    actual: Array
    predicted: Array
    probability: float | None = None  # Of the predicted class.


@dataclasses.dataclass(frozen=True)
class Baseline:
    """Compares a model with the best answer that ignores the input.

    `figure` names the figure that is compared, and `value` is what `answer` scores on it. `beaten`
    says whether the model is significantly better, and is None if even a perfect one would not be.
    """

    answer: str
    figure: str
    value: float
    loss: float
    beaten: bool | None


@dataclasses.dataclass(frozen=True)
class Scores:
    """Holds the result of an evaluation.

    The first of the `figures` is the one that models are ranked by. `confusion` counts the pairs of
    an actual and a predicted class that occurred. `masks` says that each pixel had a target.
    """

    kind: Kind
    masks: bool
    examples: int
    not_finite: int  # The number of examples whose output holds NaN or infinity.
    figures: Mapping[str, float]
    baseline: Baseline | None = None
    worst: tuple[Mistake, ...] = ()
    classes: tuple[ClassScores, ...] = ()
    confusion: Mapping[tuple[int, int], int] = dataclasses.field(default_factory=dict)

    @property
    def headline(self) -> str:
        return next(iter(self.figures))

    @property
    def merit(self) -> tuple[float, float]:
        """A key by which the better model is the greater. The loss breaks a tie."""
        value = self.figures[self.headline]
        return value if self.headline in SHARES else -value, -self.figures["loss"]


# These figures lie between 0 and 1, and more is better. The others are errors.
SHARES = frozenset({"accuracy", "pixel_accuracy", "mean_f1", "mean_dice", "mean_iou"})


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
