"""Runs real MPI jobs on loopback: the tests in inside/, and those that end a process."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ortgrad import InputError, Trainer
from ortgrad.graphs.files.writing import locked
from support.jobs import HUNG, finish, needs_mpi, start
from support.train_command import files, train, workplace  # noqa: F401
from support.training import linear

pytestmark = needs_mpi

INSIDE = Path(__file__).parent / "inside"
COMMAND = shlex.split("-m ortgrad train model.onnx --data data.npz -o out.onnx --batch-size 8")
WITHOUT_MPI = "import sys; sys.modules['mpi4py'] = None; from ortgrad.tools.cli import main; main()"
SCRIPT = """import sys, numpy as np, ortgrad
from mpi4py import MPI
comm = MPI.COMM_WORLD
trainer = ortgrad.Trainer("model.onnx", comm=comm)"""


def assert_pass_inside(processes, name, *flags):
    runner = "-m pytest -q -p no:cacheprovider"
    status, out, err = finish(start((processes, *runner.split(), *flags, INSIDE / f"{name}.py")))
    assert status == 0, out + err
    assert len(re.findall(r"\d+ passed", out)) == processes


@pytest.mark.parametrize(
    ("processes", "name"),
    [
        (3, "trainer"),
        (2, "command"),
        pytest.param(2, "trainer", marks=pytest.mark.slow),
        pytest.param(3, "command", marks=pytest.mark.slow),
    ],
)
def test_inside_a_job(processes, name):
    assert_pass_inside(processes, name)


@pytest.mark.simulated
def test_inside_a_job_on_two_gpus():
    assert_pass_inside(2, "gpus", "--simulate-cuda")


def logged_steps():
    return Path("out.log").read_text().count('"step", "step"') if Path("out.log").exists() else 0


def process_of(job, rank):
    """Waits until the job has made some more steps, and returns the ID of one of its processes."""
    deadline, wanted = time.monotonic() + HUNG, logged_steps() + 6
    while logged_steps() < wanted:
        assert job.poll() is None and time.monotonic() < deadline, finish(job)
        time.sleep(0.01)
    family = [job.pid]
    for pid in family:
        family += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        if f"PMI_RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            return pid
    raise AssertionError(f"the job has no process {rank}")


@pytest.mark.usefixtures("workplace")
def test_a_run_outlives_a_killed_process_and_a_signal_and_then_mpi():
    flags = [*COMMAND, "--mpi", "--log", "out.log", "--steps", 10**6, "--schedule", "constant"]
    job = start((3, *flags))
    os.kill(process_of(job, 1), signal.SIGKILL)
    assert finish(job)[0] != 0
    assert Trainer.load("out.ckpt").steps >= 4
    assert not Path("out.onnx").exists()

    job = start((2, *flags, "--resume"))
    os.kill(process_of(job, 1), signal.SIGTERM)
    status, _, err = finish(job)
    (step,) = re.findall(r"Stopped after step ([\d,]+), and saved out\.ckpt", err)
    assert status == 143
    assert Trainer.load("out.ckpt").steps == logged_steps() == int(step.replace(",", ""))

    words = [sys.executable, "-c", WITHOUT_MPI, *COMMAND[2:], "--resume"]
    subprocess.run([*words, "--steps", str(logged_steps() + 1)], check=True)
    refused = subprocess.run([*words, "--mpi"], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "pip install '.[mpi]'" in refused.stderr


@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(
    ("runner", "ending"),
    [
        ("", "break"),
        pytest.param("", "1 / 0", marks=pytest.mark.slow),
        pytest.param("", "MPI.Finalize(); break", marks=pytest.mark.slow),
        pytest.param("-m mpi4py", "break", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_ends_in_one_process_leaves_none_waiting(runner, ending):
    script = f"""{SCRIPT}
for step in range(3):
    if step == comm.rank == 1:
        {ending}
    trainer.step(np.ones((2, 3, 4, 4), "f4"), [0, 1])"""
    status, _, err = finish(start((2, *runner.split(), "-c", script)))
    assert status == 1
    assert "OrtGradError: process 1 has ended" in err


@pytest.mark.slow
@pytest.mark.usefixtures("workplace")
@pytest.mark.parametrize(("runner", "call"), [("", "MPI.Finalize"), ("-m mpi4py", "comm.Barrier")])
def test_a_process_that_exits_does_not_wait_for_one_in_an_mpi_call(runner, call):
    script = f"{SCRIPT}\nsys.exit(3) if comm.rank else {call}()"
    assert finish(start((2, *runner.split(), "-c", script)))[0] == 3


@pytest.mark.slow
@pytest.mark.usefixtures("workplace")
def test_a_job_of_one_is_a_plain_run_unless_the_launcher_meant_more():
    assert finish(start((1, *COMMAND, "--mpi", "--steps", 3)))[0] == 0
    train("--batch-size 8 --steps 3 -o plain.onnx")
    assert files("out.onnx") == files("plain.onnx")
    foreign = os.environ | {"OMPI_COMM_WORLD_SIZE": "4"}
    words = [sys.executable, *COMMAND, "--mpi"]
    refused = subprocess.run(words, env=foreign, capture_output=True, text=True)
    assert "started 4 processes, but MPI finds this one alone" in refused.stderr


@pytest.mark.usefixtures("workplace")
def test_processes_that_lack_the_flag_are_told_of_it(monkeypatch):
    with locked(Path("out.ckpt")):
        assert "--mpi" not in train(status=2).output
        monkeypatch.setenv("PMI_SIZE", "2")
        assert "using it; add --mpi if the 2 processes" in train(status=2).output


def test_comm_must_be_a_communicator():
    with pytest.raises(InputError, match="comm must be an mpi4py communicator"):
        Trainer(linear(), comm=2)
