"""`ortgrad train`: the best model, patience, the log, the page, and the verdict on a run."""

import dataclasses
import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortgrad
from ortgrad import Trainer
from ortgrad.tools.train.loop import verdict
from ortgrad.tools.train.loop.files import RunFiles
from ortgrad.tools.train.scoring.scorer import Scorer
from ortgrad.tools.train.scoring.scores import Baseline, Scores
from support.models import parse, run_stock
from support.train_command import files, pictures, signal_at, train, workplace  # noqa: F401
from support.training import linear, normal

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

OVERFIT = "--batch-size 8 --lr 0.05 --schedule constant --epochs 12"


@pytest.fixture
def overfitting():
    """The model starts out right on the validation data, and the training labels contradict it."""
    model, x = linear(), normal(64, 5)
    onnx.save(model, "model.onnx")
    y = run_stock(model, {"x": x})[0].argmax(1)
    np.savez("data.npz", x_train=x[:24], y_train=(y[:24] + 1) % 3, x_val=x[24:], y_val=y[24:])
    return x[24:], y[24:]


def log(event, path="out.jsonl"):
    entries = [json.loads(line, parse_constant=pytest.fail) for line in Path(path).open()]  # noqa: SIM115
    return [entry for entry in entries if entry["event"] == event]


def test_the_best_epoch_is_kept_and_patience_stops_the_run(overfitting):
    x, y = overfitting
    result = train(f"{OVERFIT} --keep best --patience 3 --log out.jsonl")
    accuracies = [entry["validation"]["accuracy"] for entry in log("epoch")]
    assert len(accuracies) == 4 and accuracies[0] == max(accuracies) > accuracies[-1]
    assert "Kept epoch 1, step 3" in result.stdout and "3 epochs without progress" in result.stderr
    train(f"{OVERFIT} --epochs 1 -o first.onnx")
    assert files("out.onnx") == files("first.onnx")
    assert (run_stock(onnx.load("out.onnx"), {"x": x})[0].argmax(1) == y).mean() == accuracies[0]

    # A run that lost patience is finished, and its checkpoint alone holds the best model.
    assert "It is kept as out.ckpt.1" in train("--steps 1").stderr
    train("--resume --checkpoint out.ckpt.1 --patience 5 --log out.jsonl")
    assert len(log("epoch")) == 6 and files("out.onnx") == files("first.onnx")


def test_stops_and_crashes_change_neither_the_best_model_nor_the_log(overfitting, monkeypatch):
    flags = f"{OVERFIT} --keep best --patience 3 --checkpoint-every 2"
    train(f"{flags} -o whole.onnx --log whole.jsonl")

    with monkeypatch.context() as patch:  # It is stopped inside the first validation.
        signal_at(patch, "evaluate", 1)
        train(f"{flags} --log out.jsonl", 130)
    assert (len(log("step")), len(log("epoch"))) == (3, 0)
    for method, call in (("save", 1), ("extend_log", 2), ("save", 3)):
        with monkeypatch.context() as patch, pytest.raises(SystemError):
            original, calls = getattr(RunFiles, method), iter(range(1, 99))

            def crash(*arguments, original=original, calls=calls, call=call):
                if next(calls) == call:
                    raise SystemError
                original(*arguments)

            patch.setattr(RunFiles, method, crash)
            train("--resume --log out.jsonl --checkpoint-every 2")
    with monkeypatch.context() as patch:
        signal_at(patch, "step", 2, signal.SIGTERM)
        train("--resume", 143)
    train("--resume --log out.jsonl")
    assert files("out.onnx", "out.ckpt", "out.jsonl") == files(
        "whole.onnx", "whole.ckpt", "whole.jsonl"
    )


def test_the_log_is_written_as_the_run_goes(monkeypatch):
    lengths, losses, step = [], [], Trainer.step

    def spy(*arguments):
        lengths.append(len(log("step")))
        losses.append(step(*arguments))
        return losses[-1]

    monkeypatch.setattr(Trainer, "step", spy)
    train("--steps 3 --batch-size 16 --lr 0.01 --schedule constant --log out.jsonl")
    assert lengths == [0, 1, 2]
    rows = [(each["step"], each["epoch"], each["loss"], each["lr"]) for each in log("step")]
    assert rows == [(1, 1, losses[0], 0.01), (2, 1, losses[1], 0.01), (3, 2, losses[2], 0.01)]
    assert [each["loss"] for each in log("epoch")] == [(losses[0] + losses[1]) / 2, losses[2]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr 1e30 --steps 99", "50 steps in a row were skipped"),
        ("--lr 1e30 --steps 6", "to inf"),
        ("--lr 3 --steps 8", "its loss went from"),
        ("--lr 300 --steps 1", "its loss went from"),
    ],
)
def test_a_run_that_diverges_fails_and_replaces_no_model(flags, cause):
    onnx.save(linear(), "model.onnx")
    np.savez("data.npz", x=normal(40, 5), y=normal(40, 3))
    Path("out.onnx").write_text("good")
    usual = "--loss mse --optimizer sgd --schedule constant --batch-size 8"
    error = train(f"{usual} {flags} --log out.jsonl --html out.html", 1).stderr.splitlines()[-1]
    assert cause in error and "lower --lr" in error
    assert Path("out.onnx").read_text() == "good" and "DIVERGED" in Path("out.html").read_text()
    assert all(float(entry["loss"]) != 0 for entry in log("step"))
    assert cause in train("--resume", 1).stderr
    train(f"{usual} --steps 1")


def test_the_best_model_outlives_a_divergence(overfitting, monkeypatch):
    step = Trainer.step

    def spoil(trainer, *batch):
        trainer.lr = 1e4 if trainer.steps >= 3 else trainer.lr
        return step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", spoil)
    Path("out.onnx").write_text("good")
    assert "does not replace out.onnx" in train(f"{OVERFIT} --keep best", 1).stderr
    assert Path("out.onnx").read_text() == "good"
    assert "is in new.onnx" in train("--resume --checkpoint out.ckpt -o new.onnx", 1).stderr
    train(f"{OVERFIT} --epochs 1 -o first.onnx")
    assert files("new.onnx") == files("first.onnx")


def test_batches_without_labels_are_no_divergence():
    onnx.save(linear(), "model.onnx")
    np.savez("data.npz", x=normal(60, 5), y=[1] + [-100] * 59)
    train("--batch-size 1 --epochs 1 --val-split 0 --log out.jsonl")
    assert sum(entry["loss"] is None for entry in log("step")) == 59


@pytest.mark.parametrize("split", [0, 0.02, 0.4])
def test_a_run_that_ends_at_chance_says_so(split):
    onnx.save(linear(), "model.onnx")
    x, flags = normal(100, 5), f"--lr 0.1 --epochs 8 --batch-size 20 --val-split {split}"
    np.savez("data.npz", x=x, y=x[:, :3].argmax(1))
    assert "chance" not in train(flags).stderr
    np.savez("data.npz", x=x * 0, y=x[:, :3].argmax(1))
    assert re.search(r"no better than chance: .* always answering '\d'", train(flags).stderr)


def test_a_loss_that_blew_up_counts_only_if_the_model_is_left_at_chance():
    losses = [1, 900, 3, 1, 0.7, 0.7]
    for beaten, cause in (
        (True, None),
        (False, "its loss went from 1 to 900, and it ended at chance"),
    ):
        baseline = Baseline("'a'", "accuracy", 0.5, 0.69, beaten)
        scores = Scores("classes", False, 99, 0, {"accuracy": 0.5, "loss": 0.7}, baseline)
        assert verdict.divergence(losses, scores, pytest.fail) == cause
    own = Scores("values", False, 99, 0, {"loss": 0.1})
    assert verdict.divergence([0, 0.2, 0.1], own, pytest.fail) is None
    # Held-out data that is unlike the training data is no divergence.
    far = dataclasses.replace(scores, figures={"accuracy": 0.5, "loss": 99})
    assert verdict.divergence([1, 0.5], far, lambda: scores) is None


def test_the_page_is_self_contained_and_names_stay_text():
    x, y = pictures(40)
    np.savez(
        "data.npz", x=x, y=y, classes=["<script>alert(1)</script>", '"><img src=x>', "\x1b[2J"]
    )
    train("--epochs 2 --val-split 0.5 --html out.html -o '<i>&.onnx'")
    page = Path("out.html").read_text()
    assert "&lt;script&gt;" in page and not re.search("<script|<img src=x|<i>&|\x1b", page)
    sources = re.findall(r'(?:src|href)="(.{0,22})', page)
    assert sources == ["data:image/png;base64,"] * 12
    assert page.count("<polyline") == 4 and 'class="confusion"' in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--log data.npz", "--log would overwrite --data"),
        ("--html model.onnx", "--html would overwrite MODEL"),
        ("--log out.onnx", "--log would overwrite --output"),
        ("--html out.ckpt", "--html would overwrite --checkpoint"),
        ("--log a --html a", "--html would overwrite --log"),
        ("--loss loss.onnx --log loss.onnx", "--log would overwrite --loss"),
        ("--loss entropy", "neither one of"),
        ("--keep best --val-split 0", "--keep best needs validation data"),
        ("--patience 2 --val-split 0", "--patience needs validation data"),
        ("--lr-scale head_w", "PATTERN=FACTOR"),
        ("--lr-scale absent=2", "matches no"),
        ("--class-weights 1,x", "neither balanced nor"),
        ("--class-weights 1,2", "class_weights"),
        ("--class-weights balanced --loss mse", "--class-weights"),
        ("--accumulate 9 --steps 8", "--accumulate is 9, but the run has only 8 steps"),
    ],
)
def test_bad_flags_write_nothing(flags, message):
    onnx.save(linear(), "loss.onnx")
    assert message in train(flags, 2).stderr
    assert sorted(os.listdir()) == ["data.npz", "loss.onnx", "model.onnx"]  # noqa: PTH208


def test_a_failed_validation_loses_no_step(monkeypatch):
    def fail(*_):
        raise ortgrad.InputError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "score", fail)
        assert "no room" in train("--batch-size 8", 2).stderr
    assert Trainer.load("out.ckpt").steps == 4


def test_the_flags_give_the_trainers_own_result(monkeypatch):
    onnx.save(linear(), "model.onnx")
    np.savez("data.npz", x=normal(12, 5), y=[0] * 6 + [1] * 4 + [2] * 2)
    batches, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda t, *batch: (batches.append(batch), step(t, *batch))[1]
    )
    flags = "--label-smoothing 0.1 --class-weights balanced --lr-scale w=0.5 --no-decay b --ema 0.9"
    flags += " --accumulate 2 --batch-size 3 --val-split 0 --schedule constant --lr 0.1"
    train(f"{flags} --steps 2")
    train(f"{flags} --steps 6 --resume")
    trainer = Trainer(
        "model.onnx",
        optimizer=ortgrad.AdamW(lr=0.1),
        label_smoothing=0.1,
        class_weights=[12 / 18, 1, 2],
        lr_scales={"w": 0.5},
        no_decay=["b"],
        ema=0.9,
        accumulate=2,
        threads=1,
    )
    for batch in batches:
        step(trainer, *batch)
    trainer.export("own.onnx")
    feeds = {"x": normal(4, 5)}
    ours, own = (run_stock(onnx.load(name), feeds)[0] for name in ("out.onnx", "own.onnx"))
    assert trainer.steps == 3 and np.array_equal(ours, own)


def test_a_loss_from_a_file_is_validated_and_resumed_without_the_file():
    onnx.save(linear(), "model.onnx")
    text = """(float[N, 3] p, float[N, 3] t) => (float[N, 3] l) {
        d = Sub(p, t) s = Mul(d, d) l = Mul(s, s) }"""
    onnx.save(parse(text), "loss.onnx")
    x, y = normal(9, 5), normal(9, 3)
    np.savez("data.npz", x=x, y=y)
    train("--loss loss.onnx --val data.npz --batch-size 4 --steps 1")
    onnx.save(parse(text.replace("Mul(s, s)", "Abs(s)")), "loss.onnx")
    assert "began with another loss" in train("--resume --loss loss.onnx --val data.npz", 2).stderr
    Path("loss.onnx").unlink()
    line = train("--resume --val data.npz --steps 2").stdout.splitlines()[0]
    error = run_stock(onnx.load("out.onnx"), {"x": x})[0] - y
    assert line.endswith(f"validation loss {(error**4).mean():.4g}")
