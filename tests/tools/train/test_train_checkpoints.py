"""`ortgrad train` gives each output a checkpoint of its own, and loses none."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ortgrad
from ortgrad.tools.train.checkpoints import default_checkpoint
from support.train_command import files, train, workplace  # noqa: F401
from support.training import linear

pytestmark = [pytest.mark.host_only, pytest.mark.usefixtures("workplace")]

RELEASED = Path(__file__).parents[2] / "promises" / "version1"


def test_no_two_outputs_have_one_checkpoint():
    endings = itertools.product(["", ".", ".onnx", ".ort", ".v1", ".run", ".ckpt"], repeat=3)
    outputs = {Path(stem + "".join(parts)) for parts in endings for stem in ("a", ".a")}
    assert len(set(map(default_checkpoint, outputs))) == len(outputs)
    assert default_checkpoint(Path("runs/a.v1.onnx")) == Path("runs/a.v1.ckpt")


def test_each_output_resumes_its_own_run():
    names = {"a.onnx": 1, "a.ort": 2, "a": 3}
    for name, steps in names.items():
        assert "no checkpoint to resume" in train(f"-o {name} --resume", 2).stderr
        assert "kept" not in train(f"-o {name} --steps {steps}").stderr
    for name, steps in names.items():
        assert f"Resuming after step {steps}." in train(f"-o {name} --resume").stderr


def test_a_released_runs_checkpoint_is_found_and_left_as_it_is():
    shutil.copy(RELEASED / "original.onnx", "model.onnx")
    shutil.copy(RELEASED / "data.npz", "data.npz")
    before = files(shutil.copy(RELEASED / "command.ckpt", "tuned.ckpt"))
    train("-o tuned.v1 --resume --epochs 2")
    steps = ortgrad.Trainer.load("tuned.v1.run.ckpt").steps
    assert steps > ortgrad.Trainer.load("tuned.ckpt").steps and files("tuned.ckpt") == before
    assert f"Resuming after step {steps}." in train("-o tuned.v1 --resume").stderr


def test_starting_afresh_keeps_every_finished_run():
    Path("disk").mkdir()
    Path("out.ckpt").symlink_to("disk/run")
    train("--steps 1")
    Path("out.ckpt").chmod(0o600)
    earlier = []
    for number in (1, 2):
        earlier += files("out.ckpt")
        assert f"It is kept as out.ckpt.{number}." in train(f"--steps {number + 1}").stderr
    assert files("out.ckpt.1", "out.ckpt.2") == earlier
    assert ortgrad.Trainer.load("disk/run").steps == 3
    assert {path.stat().st_mode & 0o777 for path in Path().glob("out.ckpt*")} == {0o600}
    assert "Resuming after step 1." in train("--resume --checkpoint out.ckpt.1").stderr


def test_a_refused_or_resumed_run_keeps_no_copy():
    train("--steps 1")
    train("--freeze absent", 2)
    train("--resume --steps 2")
    assert "would overwrite a checkpoint" in train("-o out.ckpt", 2).stderr
    names = sorted(path.name for path in Path().iterdir())
    assert names == ["data.npz", "model.onnx", "out.ckpt", "out.onnx"]


def test_a_checkpoint_in_use_is_refused_until_its_run_dies():
    flags = "train model.onnx --data data.npz -o out.onnx --threads 1 --steps 100000000"
    Path("link").symlink_to("out.ckpt")
    line = [sys.executable, "-m", "ortgrad", *flags.split()]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        try:
            assert running.stdout.readline().startswith(b"Epoch 1,")
            running.stdout.close()
            for second in ("", "--resume", "-o other.onnx --checkpoint link", "-o out.ckpt"):
                assert "another run is using it" in train(second, 2).stderr
            with pytest.raises(ortgrad.InputError, match="another run is using it"):
                ortgrad.Trainer(linear()).save("out.ckpt")
            train("--steps 1 -o other.onnx")
        finally:
            running.kill()
    steps = ortgrad.Trainer.load("out.ckpt").steps
    train(f"--resume --steps {steps + 1}")
    assert not list(Path().glob(".*lock"))
