"""`ortgrad train --mpi` gives what one process does, and only the first prints and writes."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from ortgrad import InputError, Trainer
from ortgrad.graphs.training.parallel.files import everywhere
from ortgrad.graphs.training.parallel.group import group_of
from ortgrad.tools.data.folders import loading
from support.jobs import same_everywhere
from support.models import parse
from support.optimized import assert_close
from support.train_command import files, pictures, signal_at, train
from support.training import classifier, normal

ROUNDING = 2**-16  # As for the trainer, over a few steps of SGD.
PLAIN = "--batch-norm frozen --optimizer sgd --lr 0.05 --batch-size 7 --epochs 2 --val-split 0.3"


@pytest.fixture(autouse=True)
def prepared(comm, folder):
    if comm.rank == 0:
        onnx.save(classifier(0, channels=3), "model.onnx")
        np.savez("data.npz", **dict(zip("xy", pictures(40), strict=True)))
    comm.Barrier()


def run(comm, flags="", status=0):
    """Returns what the first process printed."""
    printed = comm.allgather(train(f"--mpi {flags}", status).output)
    assert not any(printed[1:])
    return printed[0]


def save_picture(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def assert_follows(comm, flags):
    printed = run(comm, f"{PLAIN} {flags} --log out.log")
    if comm.rank == 0:
        alone = train(f"{PLAIN} {flags} -o alone.onnx --log alone.log").output
        warnings = [[n for n in text.splitlines() if "Warning" in n] for text in (printed, alone)]
        assert warnings[0] == warnings[1]
        for lines in zip(*(log.splitlines() for log in files("out.log", "alone.log")), strict=True):
            assert_alike(*map(json.loads, lines))
        got, expected = (Trainer.load(f"{name}.ckpt").weights() for name in ("out", "alone"))
        for name in expected:
            assert_close(got[name], expected[name], ROUNDING)
    comm.Barrier()
    return printed


def assert_alike(got, expected):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_alike(list(got.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    else:
        assert got == expected or got == pytest.approx(expected, rel=ROUNDING)


def test_a_folder_is_decoded_once_and_a_bad_file_is_left_out_by_all(comm, monkeypatch):
    if comm.rank == 0:
        for number, (pixels, label) in enumerate(zip(*pictures(40), strict=True)):
            save_picture(f"photos/{label}/{number}.png", pixels)
        Path("photos/0/00.png").write_text("damaged")
    comm.Barrier()
    decoded, original = [], loading.open_upright
    monkeypatch.setattr(loading, "open_upright", lambda *a: decoded.append(a) or original(*a))
    run(comm, "--data photos --steps 1 -o once.onnx")
    assert len(decoded) == len(range(comm.rank, 41, comm.size))
    printed = assert_follows(comm, "--data photos --augment flip,crop --keep best --html out.html")
    assert printed.count("00.png") == 1
    assert f"in {comm.size} processes" in printed


def test_masks(comm):
    if comm.rank == 0:
        text = "(float[N, 1, H, W] x) => (float[N, 3, H, W] y) { y = Conv(x, w, b) }"
        onnx.save(parse(text, w=normal(3, 1, 1, 1), b=normal(3)), "model.onnx")
        for number in range(20):
            mask = np.random.default_rng(number).choice([0, 1, 2, 255], (2, 2)).astype("u1")
            mask = mask.repeat(4, 0).repeat(4, 1)
            save_picture(f"scenes/images/{number}.png", mask * np.uint8(100))
            save_picture(f"scenes/masks/{number}.png", mask)
        Path("scenes/masks/1.png").write_text("damaged")
    comm.Barrier()
    assert "masks/1.png" in assert_follows(comm, "--data scenes")


def test_processes_without_an_example_take_part(comm):
    printed = run(comm, "--batch-size 1 --steps 3 --val-split 0.03")
    assert f"leaves {comm.size - 1} of the {comm.size} processes without an example" in printed
    assert "Wrote out.onnx" in printed


def test_a_built_in_batch_is_each_processs_share(comm):
    if comm.rank == 0:
        text = "(float[4, 5] x) => (float[4, 3] y) { z = MatMul(x, w) y = Add(z, rows) }"
        onnx.save(parse(text, w=normal(5, 3), rows=normal(4, 3)), "model.onnx")
        np.savez("data.npz", x=normal(40, 5), y=np.arange(40) % 3)
    comm.Barrier()
    assert "built in" in run(comm, "--batch-size 6", status=2)
    assert f"2 steps of {4 * comm.size}," in run(comm, "--steps 2 --val-split 0.25")


def test_a_signal_to_one_stops_all_and_the_resumed_run_ends_the_same(comm, monkeypatch):
    flags = "--batch-size 8 --epochs 2 --accumulate 2 --ema 0.5 --keep best"
    run(comm, f"{flags} -o whole.onnx")
    for number, (method, call) in enumerate([("step", 3), ("evaluate", 1)]):
        sent = (signal.SIGTERM, signal.SIGUSR1)[number]
        with monkeypatch.context() as patch:
            if comm.rank == comm.size - 1:
                signal_at(patch, method, call, sent)
            printed = run(comm, f"{flags} {'--resume' * number}", status=128 + sent)
        assert f"Stopped after step {3 + number}, and saved out.ckpt" in printed
    run(comm, "--resume")
    assert files("out.onnx") == files("whole.onnx")


def test_only_the_first_needs_the_checkpoint_and_writes(comm, folder, tmp_path, monkeypatch):
    flags = f"--data {folder}/data.npz --log out.log --html out.html --keep best"
    (own := tmp_path / "machine").mkdir()
    (own / "model.onnx").write_bytes(*files("model.onnx"))
    monkeypatch.chdir(own)
    run(comm, f"{flags} --epochs 1")
    assert "Resuming after step 1" in run(comm, f"{flags} --epochs 2 --resume")
    assert len(list(own.iterdir())) == (5 if comm.rank == 0 else 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "differ in --seed: process 0 has 0, but process 1 has 1"),
        ("--resume", "differ in --resume"),
        ("--lr fast", "process 1: Invalid value for '--lr'"),
        ("--data absent.npz", "process 1: absent.npz"),
        ("--data other.npz", "differ in their training data"),
    ],
)
def test_bad_input_in_one_ends_all_with_one_message(comm, flags, message):
    if comm.rank == 1:
        np.savez("other.npz", **dict(zip("xy", pictures(40, seed=1), strict=True)))
    printed = run(comm, flags if comm.rank == 1 else "", status=2)
    assert printed.count("Error") == 1
    assert message in printed
    assert not Path("out.ckpt").exists()


def test_an_error_in_the_middle_saves_the_steps_before_it(comm, monkeypatch):
    original = Trainer.step

    def step(trainer, feeds, labels):
        return original(trainer, feeds, labels + 9 * (trainer.steps == 2 and comm.rank == 1))

    monkeypatch.setattr(Trainer, "step", step)
    assert "Error: process 1: label" in run(comm, "--batch-size 8", status=2)
    assert Trainer.load("out.ckpt").steps == 2


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_lack_of_memory_in_the_first_saves_too(comm, monkeypatch):
    if comm.rank == 0:
        monkeypatch.setattr(Trainer, "evaluate", failing(MemoryError))
    assert "Error: out of memory" in run(comm, "--batch-size 8", status=2)
    assert Trainer.load("out.ckpt").steps == 4


def test_an_error_in_validation_names_its_file_once(comm, monkeypatch):
    if comm.rank == 1:
        monkeypatch.setattr(Trainer, "evaluate", failing(InputError("too bright")))
    assert "Error: process 1: data.npz (x): too bright" in run(comm, "--steps 1", status=2)


def test_an_error_that_comes_with_a_stop_is_reported(comm, monkeypatch):
    with monkeypatch.context() as patch:
        if comm.rank == 0:
            signal_at(patch, "step", 1)
            patch.setattr(Trainer, "save", failing(InputError("the disk is full")))
        assert "Error: the disk is full" in run(comm, "--batch-size 8", status=2)

    def step(trainer, *batch, original=Trainer.step):
        if trainer.steps:
            raise InputError("too dark")
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", step)
    printed = run(comm, "--batch-size 8", status=2)
    assert "Stopped after step 1" in printed
    assert "Error: process 1: too dark" in printed


def test_nan_in_all_is_no_difference(comm):
    assert "Error: ema must be" in run(comm, "--ema nan", status=2)


def test_only_a_process_with_another_checkpoint_gets_a_copy_which_has_no_name(comm, tmp_path):
    (own := tmp_path / "own").write_text(f"run {comm.rank % 2}")
    with everywhere(own, group_of(comm), trusts_own=False) as path:
        assert path.read_text() == "run 0"
        assert (path == own, path.stat().st_nlink) == ((False, 0) if comm.rank % 2 else (True, 1))


def test_a_run_that_diverges_has_one_status(comm):
    printed = run(comm, "--optimizer sgd --lr 1e30 --schedule constant --steps 4", status=1)
    assert "diverged" in printed
    assert same_everywhere(comm, Path("out.onnx").exists())
