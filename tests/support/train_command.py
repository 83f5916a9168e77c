"""Runs `ortgrad train` in the current folder, on a small model and small data."""

import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from ortgrad import Trainer
from ortgrad.tools.cli import main
from support.training import classifier


def pictures(count, seed=0):
    """Grey, and the brighter the higher their label."""
    random = np.random.default_rng(seed)
    labels = random.permutation(count) % 3
    return (random.integers(0, 60, (count, 5, 5)) + 90 * labels[:, None, None]).astype("u1"), labels


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(channels=3), "model.onnx")
    np.savez("data.npz", **dict(zip("xy", pictures(40), strict=True)))


def train(flags="", status=0):
    """Of a flag that is given twice, the last counts."""
    words = shlex.split(f"train model.onnx --data data.npz -o out.onnx --threads 1 {flags}")
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def signal_at(monkeypatch, method, call, number=signal.SIGINT):
    original, calls = getattr(Trainer, method), []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*arguments)

    monkeypatch.setattr(Trainer, method, signalling)


def recorded(key, path="out.onnx"):
    entries = {each.key: each.value for each in onnx.load(path).metadata_props}
    return json.loads(entries.get(f"ortgrad.{key}", "null"))


def files(*names):
    return [Path(name).read_bytes() for name in names]
