"""`ortgrad train`: what it learns and reports, stopping and resuming, and what it refuses."""

import os
import re
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortgrad import Trainer
from ortgrad.tools.train import display, recipe
from support.models import parse, run_stock
from support.train_command import files, pictures, recorded, signal_at, train, workplace  # noqa: F401
from support.training import classifier, linear, normal, pixelwise

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]


@pytest.fixture
def steps(monkeypatch):
    """The rate, inputs and targets of every step."""
    seen, step = [], Trainer.step

    def spy(trainer, feeds, target):
        seen.append((trainer.lr, feeds, target))
        return step(trainer, feeds, target)

    monkeypatch.setattr(Trainer, "step", spy)
    return seen


def test_it_learns_and_reports_the_accuracy_that_stock_ort_finds(monkeypatch):
    monkeypatch.setattr(display, "LOG_INTERVAL", 0)
    (x, y), (x_test, y_test) = pictures(96), pictures(50, seed=1)
    y_test[:7] = (y_test[:7] + 1) % 3
    np.savez("data.npz", X_train=x, y_train=y, X_test=x_test, y_test=y_test, classes=list("abc"))
    result = train("--epochs 30 --lr 0.05 --normalize 0.5/0.25")
    assert "Training 90/90 epoch 30, loss" in result.stderr
    *epochs, last = result.stdout.splitlines()
    assert len(epochs) == 30 and last == "Wrote out.onnx."
    assert re.fullmatch(r"Epoch 30, step 90: loss \S+, validation accuracy 86.00%", epochs[-1])
    assert recorded("classes") == ["a", "b", "c"]
    assert recorded("pictures") == {"size": [5, 5], "mean": [0.5], "std": [0.25]}
    feeds = {"x": ((x_test[:, None].repeat(3, 1) / 255 - 0.5) / 0.25).astype(np.float32)}
    assert (run_stock(onnx.load("out.onnx"), feeds)[0].argmax(1) == y_test).sum() == 43


def test_each_epoch_is_a_new_order_of_the_examples_that_are_not_held_out(steps):
    x, y = pictures(60)
    x[:, 0, 0] = np.arange(60)
    np.savez("data.npz", x=x, y=y)
    train("--epochs 2 --batch-size 8 --val-split 0.2 --lr 0.5")
    rows = np.rint([feeds["x"][:, 0, 0, 0] * 255 for _, feeds, _ in steps]).astype(int)
    assert np.array_equal(y[rows], [target for _, _, target in steps])
    first, second = rows.reshape(2, 48).tolist()
    assert first != second and set(first) == set(second)
    assert np.bincount(y[list(set(first))]).tolist() == [16, 16, 16]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", {0: 1, 9: 1}),
        ("cosine", {0: 1, 5: 0.5, 9: 0.0245}),
        ("one-cycle", {0: 0.04, 1: 0.28, 3: 1, 9: 0.0495}),
    ],
)
def test_schedules(schedule, rates, steps):
    train(f"--steps 10 --lr 1 --optimizer sgd --schedule {schedule} --val-split 0")
    assert {step: steps[step][0] for step in rates} == pytest.approx(rates, abs=1e-4)


def test_a_run_that_is_stopped_again_and_again_ends_with_the_same_bits(monkeypatch):
    flags = "--epochs 3 --batch-size 8 --precision bf16 --seed 4 --freeze norm_shift --image-size 4"
    unstopped = train(f"{flags} -o whole.onnx").stdout.splitlines()

    signal_at(monkeypatch, "step", 2)
    assert "Stopped after step 2, and saved out.ckpt" in train(flags, 130).stderr
    assert not Path("out.onnx").exists()
    assert "stopped after step 2 of 12; add --resume" in train(flags, 2).stderr
    signal_at(monkeypatch, "save", 1, signal.SIGTERM)
    assert "Stopped after step 4" in train(f"{flags} --resume", 143).stderr
    assert train("--resume --threads 2").stdout.splitlines()[:-1] == unstopped[1:-1]
    assert files("out.onnx", "out.ckpt") == files("whole.onnx", "whole.ckpt")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_crash_costs_only_the_steps_since_the_last_checkpoint(monkeypatch, steps):
    flags = "--batch-size 4 --schedule constant --checkpoint-every 2"
    train(f"{flags} --steps 12 -o whole.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(recipe.Schedule, "rate", lambda _, step: [1e-3][step // 5])
        with pytest.raises(IndexError):
            train(f"{flags} --steps 7")
    assert "Resuming after step 4." in train("--resume --steps 12").stderr
    assert files("out.onnx") == files("whole.onnx")


def test_a_resumed_run_must_be_the_same_run():
    train("--steps 2 --lr 0.01")
    before = files("out.onnx", "out.ckpt")
    np.savez("other.npz", **dict(zip("xy", pictures(40, seed=1), strict=True)))
    for flags, message in [
        ("--lr 0.02", "out.ckpt: --lr is 0.02, but this run began with 0.01"),
        ("--clip-norm 1", "--clip-norm is 1.0, but this run began without it"),
        ("--data other.npz", "began with other training data"),
        ("--steps 1", "has made 2 steps, not the 1 asked for"),
    ]:
        assert message in train(f"--resume {flags}", 2).stderr
    onnx.save(classifier(dropout=0.5, channels=3), "model.onnx")
    assert "began with another model" in train("--resume", 2).stderr
    assert files("out.onnx", "out.ckpt") == before


@pytest.mark.parametrize("loss", ["mse", "l1", "binary_cross_entropy"])
def test_other_losses_report_their_own_measure(loss):
    onnx.save(linear("Sigmoid(z)"), "model.onnx")
    x, y = normal(9, 5).astype(np.float64), normal(9, 3) > 0
    np.savez("data.npz", x, y)
    line = train(f"--loss {loss} --val data.npz --steps 1 --batch-size 4").stdout.splitlines()[0]
    error = np.abs(run_stock(onnx.load("out.onnx"), {"x": x.astype(np.float32)})[0] - y)
    measures = {"mse": f"mse {(error**2).mean():.4g}", "l1": f"l1 {error.mean():.4g}"}
    assert line.endswith(measures.get(loss, f"accuracy {(error < 0.5).mean():.2%}"))


def test_labels_for_each_pixel():
    onnx.save(pixelwise(), "model.onnx")
    x, masks = normal(5, 2, 6, 6), np.random.default_rng(0).choice([0, 1, 2, 255], (5, 4, 4, 1))
    np.savez("data.npz", images=x, masks=masks.astype(np.uint8))
    result = train("--ignore-index 255 --val data.npz --steps 1")
    right = run_stock(onnx.load("out.onnx"), {"x": x})[0].argmax(1) == masks[..., 0]
    assert f"accuracy {right.sum() / (masks != 255).sum():.2%}" in result.stdout


def test_two_inputs_and_a_batch_size_that_is_built_in(steps):
    text = """(float[2, 3] a, float[2, 3] b) => (float[2, 3] y) {
        s = Add(a, b) m = ReduceMean(b) t = Mul(m, w) y = Mul(s, t) }"""
    onnx.save(parse(text, w=normal(2, 3)), "model.onnx")
    np.savez("data.npz", a=normal(5, 3), b=normal(5, 3, seed=1), y=np.eye(3)[[0, 1, 2, 0, 1]])
    assert re.search(r"accuracy (\d?0|100).00%", train("--val data.npz --epochs 1").stdout)
    assert [len(target) for _, _, target in steps] == [2, 2]
    assert "batch size of 2 is built in" in train("--batch-size 3", 2).stderr


def test_an_integer_input_is_never_rounded():
    text = "(int32[N] x) => (float[N, 3] y) { y = Gather(w, x) }"
    onnx.save(parse(text, w=normal(4, 3)), "model.onnx")
    np.savez("data.npz", x=[0, 1.5, 3], y=[0, 1, 2])
    assert "'x' has values that int32 cannot hold" in train(status=2).stderr


def test_a_fixed_picture_size_is_used_or_replaced(steps):
    text = """(float[1, 6, 6, 1] x) => (float[1, 3, 1, 1] y) {
        t = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(t, w) y = GlobalAveragePool(c) }"""
    onnx.save(parse(text, w=normal(3, 1, 3, 3)), "model.onnx")
    for flags, size in (("", [6, 6]), ("--image-size 4x7", [4, 7])):
        train(f"--steps 1 {flags}")
        assert steps[-1][1]["x"].shape == (32, *size, 1) and recorded("pictures")["size"] == size
        x = np.zeros((1, *size, 1), np.float32)
        assert run_stock(onnx.load("out.onnx"), {"x": x})[0].shape == (1, 3, 1, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o absent/out.onnx", "absent/out.onnx: cannot write it"),
        ("-o .", "not a regular file"),
        ("--checkpoint absent/run.ckpt", "absent/run.ckpt: cannot write it"),
        ("-o model.onnx", "--output would overwrite MODEL"),
        ("--checkpoint data.npz", "--checkpoint would overwrite --data"),
        ("--checkpoint notes.txt", "notes.txt: this is not an ortgrad checkpoint"),
        ("--resume", "out.ckpt: there is no checkpoint"),
        ("--data absent", "absent: cannot read it"),
        ("--data .", "needs a subfolder of pictures for each class"),
        ("--epochs 1 --steps 1", "not both"),
        ("--val data.npz --val-split 0.5", "not both"),
        ("--val-split nan", "under 1"),
        ("--image-size 0", "not a size"),
        ("--normalize 0.5", "neither imagenet nor"),
        ("--normalize 0.5/0", "each STD above 0"),
        ("--normalize 0,0/1,1", "2 values, but the model takes 3"),
        ("--lr nan", "lr must be a number"),
        ("--classes 2", "label 2 is out of range: the model's classes are 0 to 1"),
        ("--freeze layer1", "matches no weight"),
        ("--device gpu", "device must be"),
    ],
)
def test_bad_flags_are_refused_before_the_first_step(flags, message, steps):
    Path("notes.txt").write_text("mine")
    assert message in train(flags, 2).stderr and not steps
    assert sorted(os.listdir()) == ["data.npz", "model.onnx", "notes.txt"]  # noqa: PTH208
