"""Starts real MPI jobs on this machine, and serves the tests that run inside one."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
needs_mpi = pytest.mark.skipif(
    MPIEXEC is None or importlib.util.find_spec("mpi4py") is None, reason="MPI is not installed"
)
HUNG = 600  # A job that takes this many seconds has hung.


def start(*programs, **options):
    """Each program is the number of its processes, and their arguments to Python."""
    words = [w for count, *rest in programs for w in (":", "-n", count, sys.executable, *rest)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen([MPIEXEC, *map(str, words[1:])], text=True, **pipes, **options)


def finish(job):
    """Returns the job's exit status, standard output and standard error."""
    try:
        out, err = job.communicate(timeout=HUNG)
    finally:
        job.kill()
    return job.returncode, out, err


@pytest.fixture
def comm():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.fixture
def folder(comm, tmp_path, monkeypatch):
    """All processes work in one folder."""
    common = Path(comm.bcast(str(tmp_path)))
    monkeypatch.chdir(common)
    return common


def same_everywhere(comm, value):
    return all(each == value for each in comm.allgather(value))
