"""Measures this process's resident memory as Linux counts it, and tunes its allocator."""

import contextlib
import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # These are options of glibc's mallopt.


def keep_freed_memory() -> None:
    """Stops glibc from returning memory to the system, which is PyTorch at its best.

    PyTorch has no pool on the CPU, so by default it faults in fresh pages for each large tensor.
    """
    with contextlib.suppress(AttributeError):  # Other C libraries lack this function.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


def peak_bytes() -> int | None:
    """Returns this process's peak resident memory, or None in a sandbox that does not report it."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else None


def growth_during(work: Callable[[], object]) -> int | None:
    """Runs `work`, and returns how far it raises the peak above what the process holds now."""
    # glibc keeps freed memory, which would hide the growth. Other C libraries lack this function.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = peak_bytes()
    except OSError:
        before = None
    work()
    after = peak_bytes()
    return None if before is None or after is None else after - before
