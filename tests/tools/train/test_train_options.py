"""The options of `ortgrad train` where they meet each other, and the kinds of data."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from ortgrad import Trainer
from ortgrad.tools.data.rows import Rows
from ortgrad.tools.data.source import Source
from ortgrad.tools.train.balance import balanced_weights
from support.models import parse
from support.train_command import pictures, recorded, signal_at, train, workplace

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures(workplace.__name__)]


@pytest.mark.parametrize(("declared", "names", "width"), [("C", "abcde", 5), ("3", "ab", 3)])
def test_named_classes_get_their_head_under_a_loss_from_a_file(declared, names, width):
    text = (
        f"(float[N, {declared}] z, int64[N] t) => (float l) {{ l = SoftmaxCrossEntropyLoss(z, t) }}"
    )
    onnx.save(parse(text), "loss.onnx")
    np.savez("data.npz", x=pictures(40)[0], y=np.resize(list(names), 40))
    train("--loss loss.onnx --steps 1")
    assert Trainer.load("out.ckpt").outputs[0].shape[1] == width
    assert recorded("classes") == list(names)


def test_batches_of_a_class_without_weight_are_no_sign_of_divergence():
    assert "Wrote" in train("--class-weights 0,0,1 --batch-size 1 --epochs 1").output


@pytest.mark.parametrize("axis", [1, -1])
def test_balanced_weights_count_maps_of_probabilities(axis):
    maps = np.moveaxis(np.broadcast_to([0.1, 0.3, 0.6], (2, 4, 4, 3)), -1, axis)
    weights = balanced_weights(Source(Path("data"), {}, Rows.of(maps)), None, 3, -100)
    assert weights == pytest.approx([1 / 0.3, 1 / 0.9, 1 / 1.8])


def test_balanced_weights_do_not_take_a_row_of_labels_for_probabilities():
    labels = np.array([[0, 2, 2], [2, 2, 1]])
    weights = balanced_weights(Source(Path("data"), {}, Rows.of(labels)), None, 3, -100)
    assert weights == pytest.approx([2, 2, 0.5])


@pytest.mark.parametrize(("decay", "warns"), [(0.9, True), (0.5, False)])
def test_an_average_that_has_not_forgotten_its_start_is_named(decay, warns):
    result = train(f"--ema {decay} --steps 8 --accumulate 2 --batch-size 4")
    assert ("after 4 updates, the average of --ema 0.9 is still 66%" in result.stderr) == warns
    assert ("--ema" in result.stderr) == warns


def test_the_best_epoch_is_not_compared_with_scores_on_other_data():
    for seed, name in enumerate(("first", "second"), 1):
        np.savez(name, **dict(zip("xy", pictures(9, seed), strict=True)))
    train("--keep best --val first.npz --epochs 1")
    assert "other validation data" in train("--resume --val second.npz --epochs 2", 2).stderr
    train("--resume --val first.npz --epochs 2")


def test_a_stop_during_validation_does_not_measure_the_statistics_twice(monkeypatch):
    calls, original = [], Trainer.update_statistics
    monkeypatch.setattr(Trainer, "update_statistics", lambda *given: calls.append(original(*given)))
    signal_at(monkeypatch, "evaluate", 1)
    train("--steps 1 --batch-size 2", 130)
    train("--resume")
    assert len(calls) == 1
