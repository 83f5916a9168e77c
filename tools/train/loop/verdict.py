"""Decides whether a finished run diverged, and whether its model is any better than chance."""

import math
import statistics
from collections.abc import Callable, Sequence

from ortgrad.tools.train.scoring.scores import SHARES, Scores

# A loss has blown up when it is this many times both the first step's and that of a blind guess.
BLOW_UP = 10
# This stands in for a blind guess under the user's own loss, whose first value may well be 0.
_OWN_BLIND_LOSS = 1.0
_LAST_STEPS = 50
_ENOUGH_EXAMPLES = 30  # With fewer, a good model too often fails the test of significance.

# Scores the model on a sample of its training examples. It is called only where that is needed.
Sample = Callable[[], Scores | None]


def at_chance(held_out: Scores | None, sample: Sample) -> Scores | None:
    """Returns the scores which show that the model is no better than chance, if any do.

    The held-out examples decide, unless they are too few. Then the training examples do.
    """
    baseline = held_out and held_out.baseline
    if held_out and baseline and baseline.beaten is not None:
        if baseline.beaten:
            return None
        ahead = baseline.figure in SHARES and held_out.figures[baseline.figure] > baseline.value
        if held_out.examples >= _ENOUGH_EXAMPLES or not ahead:
            return held_out
    scores = sample()
    return scores if scores and scores.baseline and scores.baseline.beaten is False else None


def divergence(losses: Sequence[float], held_out: Scores | None, sample: Sample) -> str | None:
    """Says how a run diverged, as the rest of a sentence, or returns None if it did not.

    A loss that blew up and came down again counts only if the model was left at chance.
    """
    scores = held_out or sample()
    if scores is None or not losses:
        return None
    losses = [math.inf if math.isnan(loss) else loss for loss in losses]
    blind = scores.baseline.loss if scores.baseline else _OWN_BLIND_LOSS
    limit = BLOW_UP * max(abs(losses[0]), blind)
    began = f"its loss went from {losses[0]:.4g} to"
    last = statistics.median(losses[-min(len(losses) // 4 + 1, _LAST_STEPS) :])
    if last > limit:
        return f"{began} {last:.4g}"
    # No step's loss shows what the last update did. Training examples must confirm the damage,
    # because held-out data may be unlike them.
    if _ruined(scores, limit) and (trained := sample()) and _ruined(trained, limit):
        if trained.not_finite:
            return "the model's outputs are not finite"
        return f"{began} {trained.figures['loss']:.4g}"
    if max(losses) > limit and at_chance(held_out, sample):
        return f"{began} {max(losses):.4g}, and it ended at chance"
    return None


def _ruined(scores: Scores, limit: float) -> bool:
    """A model that beats chance is not ruined, however overconfident its mistakes are."""
    useful = scores.baseline is not None and scores.baseline.beaten
    return scores.not_finite > 0 or (scores.figures["loss"] > limit and not useful)
