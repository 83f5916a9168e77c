"""The tests here are run by every process of a job, which test_jobs.py starts."""

import os
import time

from support.jobs import comm, folder  # noqa: F401


def pytest_runtest_logreport(report):
    """Ends the job at a failure, since the other processes might wait for this one for ever."""
    if report.failed:
        from mpi4py import MPI

        os.write(1, f"Process {MPI.COMM_WORLD.rank}: {report.longreprtext}\n".encode())
        time.sleep(0.5)  # The launcher drops what it has not passed on yet.
        MPI.COMM_WORLD.Abort(1)
