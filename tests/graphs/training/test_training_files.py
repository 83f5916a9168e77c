"""Checkpoints, and the training graph that other programs drive."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from ortgrad import SGD, AdamW, InputError, Trainer
from ortgrad.graphs.training.run import progress
from support.models import parse
from support.training import batch, bits, classifier, linear, normal, saved, train

pytestmark = pytest.mark.host_only

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": AdamW(0.01), "clip_norm": 0.5, "seed": 3, "classes": 4},
        {"optimizer": SGD(0.1, 0.9), "precision": "bf16", "freeze": "conv_*"},
        {"precision": "fp16", "batch_norm": "frozen"},
    ],
    ids=["fp32", "bf16", "fp16"],
)
@pytest.mark.filterwarnings("ignore:step . was skipped")
def test_a_resumed_run_has_the_bits_of_one_never_stopped(options, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "GROWTH_INTERVAL", 2)
    first = Trainer(classifier(), threads=1, **options)
    train(first, range(3))
    first.lr, first.metadata = 0.02, {"epoch": 1, "classes": ["é", "b"]}
    first.save(tmp_path / "run.ckpt")
    second = Trainer.load(tmp_path / "run.ckpt", threads=3)
    assert (second.steps, second.lr, second.metadata) == (first.steps, 0.02, first.metadata)
    assert train(second, range(3, 6)) == train(first, range(3, 6))
    assert saved(second, tmp_path) == saved(first, tmp_path) and first.steps >= 4


def test_a_checkpoint_needs_neither_the_model_nor_the_loss_file(tmp_path):
    loss = parse("(float[N, 3] a, float[N, 3] b) => (float[N, 3] c) { c = Mul(a, b) }")
    paths = [tmp_path / name for name in ("model.onnx", "loss.onnx", "model.data")]
    onnx.save(
        linear(), paths[0], save_as_external_data=True, location="model.data", size_threshold=0
    )
    onnx.save(loss, paths[1])
    first = Trainer(paths[0], loss=paths[1])
    for path in paths:
        path.unlink()
    first.save(tmp_path / "run.ckpt")
    x, target = normal(2, 5), normal(2, 3)
    assert Trainer.load(tmp_path / "run.ckpt").step(x, target) == first.step(x, target)


KILLED_WHILE_SAVING = """
import os, signal, sys
from ortgrad import Trainer
from ortgrad.graphs.training.run.buffers import HostBuffer
from support.training import train

trainer = Trainer.load(sys.argv[1])
train(trainer, [7])
read, calls = HostBuffer.read, []

def read_or_die(buffer):
    calls.append(buffer)
    if len(calls) == 10:
        os.kill(os.getpid(), signal.SIGKILL)
    return read(buffer)

HostBuffer.read = read_or_die
trainer.save(sys.argv[1])
"""


def test_a_kill_during_the_save_leaves_the_last_checkpoint(tmp_path):
    trainer, path = Trainer(classifier()), tmp_path / "run.ckpt"
    train(trainer, range(2))
    trainer.save(path)
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, path]
    assert subprocess.run(command, cwd=ROOT / "tests").returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".ortgrad-*/run.ckpt")), "the kill came before or after the save"
    resumed = Trainer.load(path)
    assert train(resumed, [2, 3]) == train(trainer, [2, 3])
    assert saved(resumed, tmp_path) == saved(trainer, tmp_path)


def test_damaged_and_foreign_files_are_refused(tmp_path):
    good, path = saved(Trainer(linear()), tmp_path), tmp_path / "bad.ckpt"
    cases = [
        (b"", "not an ortgrad checkpoint"),
        (linear().SerializeToString(), "not an ortgrad checkpoint"),
        (good[:10], "truncated"),
        (good[:-1], "truncated"),
        (good + b"\0", "corrupt"),
        (good[:8] + b"\3" + good[9:], "has version 3, and this ortgrad reads version 2"),
    ]
    for index in range(0, len(good), 7):
        flipped = good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]
        cases.append((flipped, "corrupt" if index >= 20 else ""))
    for data, message in cases:
        path.write_bytes(data)
        with pytest.raises(InputError, match=f"bad.ckpt: .*{message}"):
            Trainer.load(path)
    with pytest.raises(InputError, match="cannot read it"):
        Trainer.load(tmp_path / "absent.ckpt")


def test_a_save_that_fails_keeps_the_old_file(tmp_path):
    trainer = Trainer(linear())
    good = saved(trainer, tmp_path)
    with pytest.raises(InputError, match="cannot write it"):
        trainer.save(tmp_path / "absent" / "state.ckpt")
    trainer.metadata = {"array": np.zeros(1)}
    with pytest.raises(InputError, match="metadata must be JSON"):
        saved(trainer, tmp_path)
    assert (tmp_path / "state.ckpt").read_bytes() == good


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_documented_loop_drives_the_training_graph_on_bare_ort(
    precision, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    trainer = Trainer(classifier(), precision=precision, freeze="norm_scale")
    train(trainer, range(2))
    before = bits(trainer.weights())
    trainer.export_training_graph("step.onnx")
    model = onnx.load("step.onnx")
    onnx.checker.check_model(model)
    assert {each.domain for each in (*model.graph.node, *model.opset_import)} == {"", "ai.ortgrad"}
    assert {each.key: each.value for each in model.metadata_props}["ortgrad.training_graph"] == "1"
    assert bits(trainer.weights()) == before

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)
    (loop,) = (block for block in blocks if "onnxruntime.InferenceSession" in block)
    batches = [(feeds["x"], labels) for feeds, labels in map(batch, range(2, 5))]
    batches.insert(1, (batches[0][0] * np.nan, batches[0][1]))
    scope = {"batches": batches, "steps": trainer.steps}
    exec(loop, scope)

    # A session fuses what the file rounds between nodes. AdamW moves a weight by 1e-3 in a step.
    losses, unit = train(trainer, range(2, 5)), 2.0 ** (-24 if precision == "fp32" else -9)
    assert scope["loss"] == pytest.approx(losses[-1], rel=16 * unit)
    assert scope["steps"] == 5 and "norm_scale" not in scope["state"]
    for name in trainer.trained:
        expected = trainer.weights()[name]
        np.testing.assert_allclose(scope["state"][name], expected, rtol=1e-6, atol=1e-7 + unit / 16)
