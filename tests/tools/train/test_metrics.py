"""The metrics, against hand arithmetic, and the tests of chance."""

import math

import numpy as np
import pytest

from ortgrad import InputError
from ortgrad.graphs.training.head.activation import Activation
from ortgrad.graphs.training.head.meaning import OutputMeaning
from ortgrad.graphs.training.parallel.messages import decode, encode
from ortgrad.tools.train.scoring import chance
from ortgrad.tools.train.scoring.metrics import metrics_for
from ortgrad.tools.train.scoring.readout import Readout

pytestmark = pytest.mark.host_only


def readout(kind="classes", activation=None, axis=1, **fields):
    return Readout(OutputMeaning("y", activation, axis, None), kind, **fields)


def score(output, targets, kind="classes", batch=3, **fields):
    metrics = metrics_for(readout(kind, **fields))
    output, targets = np.asarray(output), np.asarray(targets)
    for start in range(0, len(output), batch):
        metrics.add(output[start : start + batch], targets[start : start + batch])
    return metrics.scores()


def logits_of(labels, classes):
    return np.moveaxis(np.eye(classes)[np.asarray(labels)], -1, 1) * 5


@pytest.mark.parametrize("kind", ["classes", "labels", "values"])
def test_shares_merge_into_the_scores_of_the_whole(kind):
    random = np.random.default_rng(0)
    output, noise = random.normal(size=(2, 70, 3, 2, 2))
    noisy = output + noise
    targets = {"classes": noisy.argmax(1), "labels": noisy > 0, "values": noisy + 100}[kind]
    whole, merged = (metrics_for(readout(kind)) for _ in range(2))
    whole.add(output, targets)
    for rows in np.split(np.arange(70), [0, 5, 5, 48]):
        share = metrics_for(readout(kind))
        if len(rows):
            share.add(output[rows], targets[rows])
        merged.merge(decode(encode(share.totals())))
    got, expected = merged.scores(), whole.scores()
    assert got.figures == pytest.approx(expected.figures, rel=1e-12)
    assert got.baseline.value == pytest.approx(expected.baseline.value, rel=1e-12)
    assert (got.examples, got.classes, got.confusion) == (70, expected.classes, expected.confusion)
    assert [each.index for each in got.worst] == [each.index for each in expected.worst]
    np.testing.assert_array_equal(merged.totals().get("groups"), whole.totals().get("groups"))


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_a_classifier(batch):
    logits = logits_of([0, 0, 1, 1, 1, 0, 1, 3], 4)
    logits[5] *= 2
    scores = score(logits, [0, 0, 0, 1, 1, 2, 2, -100], batch=batch, names=tuple("abcd"))
    assert scores.confusion == {(0, 0): 2, (0, 1): 1, (1, 1): 2, (2, 0): 1, (2, 1): 1}
    rows = [(each.name, each.precision, each.recall, each.f1) for each in scores.classes]
    assert rows == [
        ("a", 2 / 3, 2 / 3, 2 / 3),
        ("b", 1 / 2, 1, 2 / 3),
        ("c", None, 0, 0),
        ("d", None, None, None),
    ]
    usual = math.log(math.exp(5) + 3)
    loss = (4 * (usual - 5) + 2 * usual + math.log(math.exp(10) + 3)) / 7
    assert scores.figures == pytest.approx({"accuracy": 4 / 7, "mean_f1": 4 / 9, "loss": loss})
    assert [each.index for each in scores.worst[:3]] == [5, 2, 6]
    assert (scores.baseline.answer, scores.baseline.value) == ("'a'", 3 / 7)


def test_each_activation_is_applied_exactly_once():
    wanted = np.array([[0.2, 0.8], [0.9, 0.1]])
    odds = np.log(wanted[:, 1:] / wanted[:, :1])
    for output, activation in [
        (np.log(wanted) + 700, None),
        (wanted, Activation.SOFTMAX),
        (np.log(wanted), Activation.LOG_SOFTMAX),
        (odds, None),
        (odds[:, 0], None),
        (wanted[:, 1:, None, None], Activation.SIGMOID),
    ]:
        assert readout(activation=activation).probabilities(output) == pytest.approx(wanted)
        loss = score(output, [1, 1], activation=activation).figures["loss"]
        assert loss == pytest.approx(-math.log(0.8 * 0.1) / 2)


def test_soft_labels():
    scores = score(np.log([[0.2, 0.8]]), [[0.7, 0.3]])
    assert scores.figures["loss"] == pytest.approx(-0.7 * math.log(0.2) - 0.3 * math.log(0.8))
    assert scores.confusion == {(0, 1): 1}


@pytest.mark.parametrize("axis", [1, 3])
def test_masks(axis):
    actual = [[[0, 0, 1], [0, 1, 1]], [[0, 0, 2], [0, 255, 0]]]
    predicted = [[[0, 1, 1], [0, 1, 0]], [[0, 0, 0], [0, 2, 0]]]
    logits = np.moveaxis(logits_of(predicted, 3), 1, axis)
    scores = score(logits, actual, axis=axis, ignore_index=255)
    assert [(each.iou, each.f1) for each in scores.classes] == [(6 / 9, 0.8), (0.5, 2 / 3), (0, 0)]
    assert scores.headline == "mean_iou" and scores.merit[0] == pytest.approx(7 / 18)
    assert scores.figures["mean_dice"] == pytest.approx((0.8 + 2 / 3) / 3)
    assert scores.figures["pixel_accuracy"] == 8 / 11
    assert scores.baseline.value == pytest.approx(7 / 11 / 3)
    assert [(each.index, each.error) for each in scores.worst] == [(1, 0.6), (0, 0.5)]


def test_a_mask_from_one_unit_leaves_out_ignored_pixels():
    output, actual = [[[[3, -3], [3, 3]]]], [[[[1.0, 1], [0, 255]]]]
    assert score(output, actual, ignore_index=255).confusion == {(1, 1): 1, (1, 0): 1, (0, 1): 1}


def test_several_labels_for_each_example():
    output = [[0.9, 0.8], [0.6, 0.1], [0.2, 0.3]]
    scores = score(output, [[1, 1], [0, 0], [0, 1]], "labels", activation=Activation.SIGMOID)
    assert [(each.precision, each.recall) for each in scores.classes] == [(0.5, 1), (1, 0.5)]
    loss = -math.log(0.9 * 0.8 * 0.4 * 0.9 * 0.8 * 0.3) / 6
    wanted = {"mean_f1": 2 / 3, "mean_iou": 0.5, "accuracy": 4 / 6, "loss": loss}
    assert scores.figures == pytest.approx(wanted)


def test_a_regression():
    targets = 1e9 + np.array([[0, 10], [2, 10], [4, 16]])
    scores = score(targets + np.array([[1, 0], [0, -3], [0, 0]]), targets, "values", batch=2)
    wanted = {"mse": 10 / 6, "l1": 4 / 6, "largest_error": 3, "loss": 10 / 6}
    assert scores.figures == pytest.approx(wanted) and scores.merit[0] < 0
    assert scores.baseline.value == pytest.approx((8 / 3 + 8) / 2)


def test_an_output_that_is_not_finite_is_counted_and_ranks_worst():
    scores = score([[9, 0], [np.nan, 0], [0, 9]], [1, 0, 1])
    assert scores.not_finite == 1 and scores.worst[0].index == 1
    assert scores.confusion == {(1, 0): 1, (1, 1): 1}
    assert scores.figures["accuracy"] == 1 / 3


def test_nothing_counts_if_every_label_is_ignored():
    assert score([[1, 2]], [-100]) is None


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([3], "label 3 is out of range"),
        ([-1], "label -1 is out of range"),
        ([0.5], "label 0.5 is out of range"),
        ([[0, 1]], r"shape \[2\], not \[\]"),
        ([[0, 2, 0]], "between 0 and 1"),
    ],
)
def test_targets_that_do_not_fit(targets, message):
    with pytest.raises(InputError, match=message):
        score([[1, 2, 3]], targets)


def test_the_binomial_test():
    # Of 20 fair coins, 14 or more are heads with probability 0.058, and 15 or more with 0.021.
    verdicts = [chance.beats_commonest_class(hits, 10, 20) for hits in (3, 10, 14, 15, 20)]
    assert verdicts == [False, False, False, True, True]
    assert chance.beats_commonest_class(4, 2, 4) is None
    assert chance.beats_commonest_class(9, 9, 9) is None
    assert chance.beats_commonest_class(9500, 9500, 10_000) is False


def test_masks_beat_chance_only_by_looking():
    random = np.random.default_rng(0)
    actual, guess = (random.random((2, 12, 8, 8)) < 0.4).astype(int)
    mostly_right = np.where(random.random(actual.shape) < 0.5, actual, guess)
    for predicted, beaten in [(0 * actual, False), (guess, False), (mostly_right, True)]:
        assert score(logits_of(predicted, 2), actual).baseline.beaten is beaten
    assert score(logits_of(actual[:3], 2), actual[:3]).baseline.beaten is None
