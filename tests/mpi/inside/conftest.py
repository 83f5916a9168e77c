"""The tests here are run by every process of a job, which test_jobs.py starts."""

from support.jobs import comm, folder  # noqa: F401
