"""Tests whether a model does significantly better than answering without looking."""

import math

import numpy as np

from ortgrad.opset.core.numerics import Array

LEVEL = 0.05  # A model that only guesses passes a test at most this often.
FEWEST_GROUPS = 5  # Even winning on each of fewer happens by luck more often than LEVEL.
_RESAMPLES = 400


def beats_commonest_class(hits: int, commonest: int, total: int) -> bool | None:
    """Makes the exact one-sided binomial test of accuracy against the no-information rate.

    Returns None if not even `total` hits would be significant.
    """
    rate = commonest / total
    if rate**total > LEVEL:
        return None
    tail = (
        math.exp(_log_choose(total, k) + k * math.log(rate) + (total - k) * math.log1p(-rate))
        for k in range(hits, total + 1)
    )
    return hits > commonest and sum(tail) <= LEVEL


def beats_blind_overlap(groups: Array) -> bool | None:
    """Tests by a bootstrap whether the mean IoU is above that of constant and of random answers.

    `groups` is [G, 4, C]: for each group of examples and each class, the hits and the actual,
    predicted and counted places. Whole groups are resampled, because the pixels of one picture are
    not independent. Returns None if there are too few groups.
    """
    if len(groups) < FEWEST_GROUPS or constant_overlap(groups.sum(0)) == 1:
        return None
    shares = np.full(len(groups), 1 / len(groups))
    wins = 0
    for weights in np.random.default_rng(0).multinomial(len(groups), shares, _RESAMPLES):
        counts = np.tensordot(weights, groups, 1).astype(np.float64)
        hits, actual, predicted, counted = counts
        by_luck = actual * predicted / np.maximum(counted, 1)
        blind = max(constant_overlap(counts), mean_iou(by_luck, actual, predicted))
        wins += mean_iou(hits, actual, predicted) > blind
    return wins >= (1 - LEVEL) * _RESAMPLES


def constant_overlap(counts: Array) -> float:
    """Returns the mean IoU of always giving the commonest answer, for counts of shape [4, C]."""
    _, actual, _, counted = counts
    exclusive = actual.sum() == counted.max()
    given = np.arange(len(actual)) == actual.argmax() if exclusive else 2 * actual > counted
    return mean_iou(actual * given, actual, counted * given)


def mean_iou(hits: Array, actual: Array, predicted: Array) -> float:
    """Averages the IoU over the classes that occur or are predicted, and is 1 if there are none."""
    union = actual + predicted - hits
    return float(np.mean(hits[union > 0] / union[union > 0])) if union.any() else 1.0


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
