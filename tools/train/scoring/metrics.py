"""Accumulates the metrics of a model batch by batch, in memory that the data does not affect."""

import abc
import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortgrad.opset.core.errors import require
from ortgrad.opset.core.numerics import Array
from ortgrad.tools.train.scoring import chance
from ortgrad.tools.train.scoring.readout import Readout
from ortgrad.tools.train.scoring.scores import Baseline, ClassScores, Mistake, Scores

MOST_MISTAKES = 12
_GROUPS = 32  # The examples are dealt into this many groups, which the bootstrap resamples.
_TINY = math.exp(-100)  # A probability counts as at least this, as in PyTorch's BCELoss.


def metrics_for(readout: Readout) -> "Metrics":
    if readout.kind == "values":
        return _Values(readout)
    return _Classes(readout) if readout.kind == "classes" else _Labels(readout)


class Metrics(abc.ABC):
    """Takes the outputs and targets of one batch after another, and then gives their scores.

    Examples are numbered in the order in which they are added.
    """

    def __init__(self, readout: Readout) -> None:
        self._readout = readout
        self._examples = self._not_finite = 0
        self._places = 0  # The number of targets that count.
        self._loss = 0.0
        self._masks = False
        self._worst: list[Mistake] = []

    def add(self, output: Array, targets: Array) -> None:
        targets = self._readout.aligned(targets, output)
        self._masks = self._readout.arranged(output).ndim > 2
        # One example at a time keeps the float64 copies of large masks small.
        for row, target in enumerate(targets):
            with np.errstate(all="ignore"):
                mistake = self._add(output[row : row + 1], target)
            self._examples += 1
            if mistake is not None:
                self._rank(mistake)

    def totals(self) -> dict[str, Any]:
        """Returns all that has been added, as a message for another process."""
        return {
            "examples": self._examples,
            "not_finite": self._not_finite,
            "places": self._places,
            "loss": self._loss,
            "masks": self._masks,
            "worst": [vars(mistake) for mistake in self._worst],
        }

    def merge(self, totals: Mapping[str, Any]) -> None:
        """Adds the examples that other metrics have counted, behind those that are here."""
        for fields in totals["worst"]:
            self._rank(Mistake(**fields | {"index": self._examples + fields["index"]}))
        self._examples += totals["examples"]
        self._not_finite += totals["not_finite"]
        self._places += totals["places"]
        self._loss += totals["loss"]
        self._masks |= totals["masks"]

    def scores(self) -> Scores | None:
        """Returns None if no target counted."""
        return self._scores() if self._places else None

    @abc.abstractmethod
    def _add(self, output: Array, target: Array) -> Mistake | None:
        """Counts one example. Its output still has the batch axis, and its target does not."""

    @abc.abstractmethod
    def _scores(self) -> Scores: ...

    def _rank(self, mistake: Mistake) -> None:
        self._worst.append(mistake)
        self._worst.sort(key=lambda m: -math.inf if math.isnan(m.error) else -m.error)
        del self._worst[MOST_MISTAKES:]

    def _checked(self, values: Array) -> Array:
        self._not_finite += not np.isfinite(values).all()
        return values


class _Counted(Metrics):
    """Counts for each class its hits, and its actual, predicted and counted places."""

    _groups: Array | None = None

    def totals(self) -> dict[str, Any]:
        return super().totals() | {"groups": self._groups}

    def merge(self, totals: Mapping[str, Any]) -> None:
        if totals["groups"] is not None:
            groups = np.roll(totals["groups"], self._examples, 0)
            self._groups = groups if self._groups is None else self._groups + groups
        super().merge(totals)

    def _count(self, *counts: Array) -> None:
        if self._groups is None:
            self._groups = np.zeros((_GROUPS, 4, len(counts[0])), np.int64)
        self._groups[self._examples % _GROUPS] += np.stack(counts)

    def _used_groups(self) -> Array:
        assert self._groups is not None
        return np.asarray(self._groups[self._groups.any((1, 2))])

    def _result(
        self, accuracy: float, baseline: Baseline, confusion: dict[tuple[int, int], int]
    ) -> Scores:
        counts = self._used_groups().sum(0)
        classes = tuple(
            ClassScores(self._readout.name(number), *row)
            for number, row in enumerate(counts[:3].T.tolist())
        )
        f1 = float(np.mean([each.f1 for each in classes if each.f1 is not None] or 1.0))
        iou = chance.mean_iou(*counts[:3])
        if self._masks:
            figures = {"mean_iou": iou, "mean_dice": f1, "pixel_accuracy": accuracy}
        elif self._readout.kind == "labels":
            figures = {"mean_f1": f1, "mean_iou": iou, "accuracy": accuracy}
        else:
            figures = {"accuracy": accuracy, "mean_f1": f1}
        return Scores(
            self._readout.kind,
            self._masks,
            self._examples,
            self._not_finite,
            figures | {"loss": self._loss / self._places},
            baseline,
            tuple(self._worst),
            classes,
            confusion,
        )

    def _overlap_baseline(self, answer: str, loss: float) -> Baseline:
        groups = self._used_groups()
        value, beaten = chance.constant_overlap(groups.sum(0)), chance.beats_blind_overlap(groups)
        return Baseline(answer, "mean_iou", value, loss, beaten)


class _Classes(_Counted):
    """Scores one class for each example or pixel, given by its number or by probabilities."""

    def __init__(self, readout: Readout) -> None:
        super().__init__(readout)
        self._confusion = collections.Counter[tuple[int, int]]()

    def totals(self) -> dict[str, Any]:
        return super().totals() | {"confusion": list(self._confusion.items())}

    def merge(self, totals: Mapping[str, Any]) -> None:
        self._confusion.update({tuple(pair): count for pair, count in totals["confusion"]})
        super().merge(totals)

    def _add(self, output: Array, target: Array) -> Mistake | None:
        probabilities = self._checked(self._readout.probabilities(output)[0])
        width = len(probabilities)
        actual, losses = self._labels_and_losses(probabilities, target)
        predicted, counted = np.asarray(probabilities.argmax(0)), actual >= 0
        if not counted.any():
            return None
        # NaN is no answer, so it is neither a hit nor a prediction of another class.
        answered = counted & ~np.isnan(probabilities).any(0)
        truth, guess = actual[answered], predicted[answered]
        pairs, repeats = np.unique(truth * width + guess, return_counts=True)
        for pair, repeat in zip(pairs.tolist(), repeats.tolist(), strict=True):
            self._confusion[divmod(pair, width)] += repeat
        parts, places = (truth[truth == guess], actual[counted], guess), int(counted.sum())
        counts = [np.bincount(part, minlength=width) for part in parts]
        self._count(*counts, np.full(width, places))
        loss = float(losses[counted].sum())
        self._loss, self._places = self._loss + loss, self._places + places
        if self._masks:
            return Mistake(self._examples, 1 - chance.mean_iou(*counts), actual, predicted)
        return Mistake(self._examples, loss, actual, predicted, float(probabilities.max()))

    def _labels_and_losses(self, probabilities: Array, target: Array) -> tuple[Array, Array]:
        """Returns each place's class, which is -1 where it does not count, and cross-entropy."""
        width, ignored = len(probabilities), self._readout.ignore_index
        if target.ndim == probabilities.ndim:
            shares, counted = target.astype(np.float64), np.full(target.shape[1:], True)
            if len(shares) == 1:
                shares, counted = np.concatenate([1 - shares, shares]), shares[0] != ignored
            _require_shares(shares[:, counted])
            losses = -(shares * np.log(np.maximum(probabilities, _TINY))).sum(0)
            return np.where(counted, shares.argmax(0), -1), np.asarray(losses)
        labels = np.asarray(target).astype(np.int64)
        counted = labels != ignored
        wrong = np.asarray(target)[
            counted & ((labels < 0) | (labels >= width) | (labels != target))
        ]
        known = f"the model's classes are 0 to {width - 1}, and {ignored} is ignored"
        require(not wrong.size, f"label {next(iter(wrong), 0)} is out of range: {known}")
        chosen = np.take_along_axis(probabilities, np.where(counted, labels, 0)[None], 0)[0]
        return np.where(counted, labels, -1), np.asarray(-np.log(np.maximum(chosen, _TINY)))

    def _scores(self) -> Scores:
        hits, actual, _, _ = self._used_groups().sum(0)
        right, commonest, total = int(hits.sum()), int(actual.max()), self._places
        answer, loss = repr(self._readout.name(int(actual.argmax()))), math.log(len(actual))
        if self._masks:
            baseline = self._overlap_baseline(answer, loss)
        else:
            beaten = chance.beats_commonest_class(right, commonest, total)
            baseline = Baseline(answer, "accuracy", commonest / total, loss, beaten)
        return self._result(right / total, baseline, dict(self._confusion))


class _Labels(_Counted):
    """Scores labels of which any number may apply to an example or a pixel."""

    def _add(self, output: Array, target: Array) -> Mistake | None:
        probabilities = self._checked(self._readout.probabilities(output)[0])
        counted = target != self._readout.ignore_index
        shares = np.where(counted, target, 0).astype(np.float64)
        _require_shares(shares)
        if not counted.any():
            return None
        yes, no = (np.log(np.maximum(each, _TINY)) for each in (probabilities, 1 - probabilities))
        loss = -float((shares * yes + (1 - shares) * no)[counted].sum())
        actual, predicted = shares > 0.5, (probabilities > 0.5) & counted
        parts = (actual & predicted, actual, predicted, counted)
        counts = [part.reshape(len(part), -1).sum(1) for part in parts]
        self._count(*counts)
        places = int(counted.sum())
        self._loss, self._places = self._loss + loss, self._places + places
        error = 1 - chance.mean_iou(*counts[:3]) if self._masks else loss / places
        return Mistake(self._examples, error, actual, predicted)

    def _scores(self) -> Scores:
        hits, actual, predicted, _ = self._used_groups().sum((0, 2)).tolist()
        accuracy = 1 - (actual + predicted - 2 * hits) / self._places
        baseline = self._overlap_baseline("with the commonest labels", math.log(2))
        return self._result(accuracy, baseline, {})


class _Values(Metrics):
    """Scores a regression. Its baseline answers the mean of each channel."""

    def __init__(self, readout: Readout) -> None:
        super().__init__(readout)
        self._absolute = self._largest = 0.0
        # The moments are taken around the first target, so that a large mean costs no accuracy.
        self._centre: Array | None = None
        self._sums: Array = np.zeros((2, 1))

    def totals(self) -> dict[str, Any]:
        moments = {"centre": self._centre, "sums": self._sums}
        return super().totals() | moments | {"absolute": self._absolute, "largest": self._largest}

    def merge(self, totals: Mapping[str, Any]) -> None:
        if totals["centre"] is not None:
            self._centre = totals["centre"] if self._centre is None else self._centre
            (first, second), shift = totals["sums"], (totals["centre"] - self._centre)[:, 0]
            moved = shift * totals["places"] / len(shift)
            self._sums = self._sums + np.stack(
                [first + moved, second + shift * (2 * first + moved)]
            )
        self._absolute += totals["absolute"]
        self._largest = float(np.maximum(self._largest, totals["largest"]))
        super().merge(totals)

    def _add(self, output: Array, target: Array) -> Mistake | None:
        values = self._checked(self._readout.arranged(output)[0].astype(np.float64))
        errors, rows = np.abs(values - target), target.reshape(len(target), -1).astype(np.float64)
        if self._centre is None:
            self._centre = rows[:, :1]
        offsets = rows - self._centre
        self._sums = self._sums + np.stack([offsets.sum(1), np.square(offsets).sum(1)])
        squares = float(np.square(errors).sum())
        self._loss, self._places = self._loss + squares, self._places + errors.size
        self._absolute += float(errors.sum())
        self._largest = float(np.maximum(self._largest, errors.max()))
        return Mistake(self._examples, squares / errors.size, target.copy(), values)

    def _scores(self) -> Scores:
        means, squares = self._sums / (self._places / self._sums.shape[1])
        variance, mse = float(np.mean(squares - means**2)), self._loss / self._places
        errors, error = {"mse": mse, "l1": self._absolute / self._places}, self._readout.error
        figures = {error: errors[error], **errors, "largest_error": self._largest}
        blind_loss = variance if error == "mse" else math.sqrt(max(variance, 0))
        enough = self._examples >= chance.FEWEST_GROUPS and variance > 0
        return Scores(
            "values",
            False,
            self._examples,
            self._not_finite,
            figures | {"loss": errors[error]},
            Baseline("the mean", "mse", variance, blind_loss, mse < variance if enough else None),
            tuple(self._worst),
        )


def _require_shares(targets: Array) -> None:
    inside = bool(((targets >= 0) & (targets <= 1)).all())
    require(inside, "targets in the shape of the output must lie between 0 and 1")
