"""What users stored with a release opens whole in every later one.

The files in version1/ were written by release 0.1.0 and are never written again. `expected.npz`
holds a batch, and what that release computed from each file. The checkpoints in version2/ have
their results in `checkpoints.npz`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ortgrad
from ortgrad.tools.cli import main
from ortgrad.tools.compare import relative_error
from support.models import bare_session

STORED = Path(__file__).with_name("version1")
RESULTS = STORED.with_name("results1")
SECOND = STORED.with_name("version2")
# The promise of math="fast", which is what lets two releases or two CPUs differ.
ALLOWED = 1e-5


@pytest.fixture(scope="module")
def expected():
    with np.load(STORED / "expected.npz") as arrays:
        return dict(arrays)


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_a_converted_model(expected):
    path, feeds = STORED / "converted.onnx", {"x": expected["x"]}
    sessions = [
        bare_session(onnx.load(path), ours=True),
        bare_session(ortgrad.lower(path)),
        ortgrad.InferenceSession(path),
    ]
    for session in sessions:
        assert relative_error(session.run(None, feeds)[0], expected["y"]) <= ALLOWED


def test_a_checkpoint(expected):
    trainer = ortgrad.Trainer.load(STORED / "trainer.ckpt")
    assert (trainer.steps, trainer.lr, trainer.metadata) == (3, 0.02, {"note": "été"})
    for name, array in trainer.weights().items():
        assert np.array_equal(array, expected[f"weights/{name}"])
    # The second loss depends on the optimizer's state, the clipping and what is frozen.
    losses = [trainer.step(expected["x"], expected["labels"]) for _ in range(2)]
    assert relative_error(np.array(losses), expected["losses"]) <= ALLOWED


def test_a_checkpoint_with_restored_norms_an_average_and_pending_gradients():
    trainer = ortgrad.Trainer.load(SECOND / "trainer.ckpt")
    with np.load(SECOND / "checkpoints.npz") as expected:
        for name, array in trainer.weights().items():
            assert np.array_equal(array, expected[f"weights/{name}"])
        losses = [trainer.step(expected["x"], expected["labels"]) for _ in range(3)]
        assert relative_error(np.array(losses), expected["losses"]) <= ALLOWED
        assert relative_error(trainer.evaluate(expected["x"])[0], expected["y"]) <= ALLOWED


def test_a_training_graph(expected):
    session = bare_session(onnx.load(STORED / "step.onnx"), ours=True)
    feeds = {"x": expected["x"], "train/target": expected["labels"]}
    (status,) = session.run(["train/status"], feeds | {"train/learning_rate": np.zeros((), "f4")})
    assert relative_error(status[:1], expected["losses"][:1]) <= ALLOWED


@pytest.mark.parametrize("results", [STORED / "expected.npz", SECOND / "checkpoints.npz"])
def test_the_train_commands_checkpoint(results, expected, tmp_path):
    shutil.copy(results.with_name("command.ckpt"), tmp_path / "out.ckpt")
    flags = ["--data", STORED / "data.npz", "-o", tmp_path / "out.onnx", "--resume", "--epochs", 2]
    assert cli("train", STORED / "original.onnx", *flags).exit_code == 0
    (y,) = bare_session(onnx.load(tmp_path / "out.onnx")).run(None, {"x": expected["x"]})
    with np.load(results) as arrays:
        assert relative_error(y, arrays["resumed"]) <= ALLOWED


@pytest.mark.parametrize("case", sorted((STORED / "cases").iterdir()), ids=lambda path: path.name)
def test_an_exported_case(case):
    ortgrad.testing.assert_case(case)


def assert_has_the_fields(new, old, place="report"):
    """So a program that reads the old report reads the new. A null may stand for any value."""
    if isinstance(old, dict) and new is not None:
        for key, value in old.items():
            assert key in new, f"{place} has lost {key!r}"
            assert_has_the_fields(new[key], value, f"{place}.{key}")
    elif isinstance(old, list) and old and new:
        assert_has_the_fields(new[0], old[0], f"{place}[0]")
    elif None not in (old, new):
        assert type(new) is type(old) or {type(new), type(old)} == {int, float}, place


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("report.json", ["validate", STORED / "original.onnx", "--trace", STORED / "faulty.npz"]),
        ("bench.json", ["bench", "fprop:fp32:x=1x2x9:w=2x2x3", "--peer=ort", "--seconds=0"]),
    ],
)
def test_a_json_report(name, arguments, tmp_path):
    cli(*arguments, "--json", tmp_path / name)
    old, new = (json.loads((folder / name).read_text()) for folder in (STORED, tmp_path))
    assert (old["version"], new["version"], new["ok"]) == (1, 1, old["ok"])
    assert new.get("first_failure") == old.get("first_failure")
    assert_has_the_fields(new, old)


@pytest.mark.host_only
@pytest.mark.parametrize("line", [("predict",), ("evaluate", "--data")], ids=lambda line: line[0])
def test_a_json_result(line, tmp_path):
    """results1/ has the first version of each format, which is younger than release 0.1.0."""
    command, *flag = line
    path = tmp_path / f"{command}.json"
    cli(command, STORED / "original.onnx", *flag, STORED / "data.npz", "--json", path)
    old, new = (json.loads((folder / path.name).read_text()) for folder in (RESULTS, tmp_path))
    assert_has_the_fields(new, old)
    assert (old["version"], new["version"], new.get("confusion")) == (1, 1, old.get("confusion"))
    for ours, stored in zip(new.get("predictions", ()), old.get("predictions", ()), strict=True):
        assert ours["class"] == stored["class"]
        assert ours["probability"] == pytest.approx(stored["probability"], rel=ALLOWED)
