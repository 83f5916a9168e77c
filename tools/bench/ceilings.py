"""Measures this CPU's peak arithmetic and copy rates, on the benchmark's own number of threads."""

import concurrent.futures
import ctypes
import functools
import threading
import time
from collections.abc import Callable

import numpy as np

from ortgrad.kernels.library import instruction_set, native_library

_TRIES = 5
_ROUNDS = 5_000_000  # One try then takes about ten milliseconds.
_BYTES_IN_A_TRY = 2**28
LARGER_THAN_CACHES = 2**29


@functools.cache
def flops_per_second(threads: int) -> float:
    spin = native_library()[f"ortgrad_multiply_add_{instruction_set()}"]
    spin.argtypes, spin.restype = [ctypes.c_int64], ctypes.c_double
    return _best_rate([functools.partial(spin, _ROUNDS)] * threads)


@functools.cache
def bytes_per_second(threads: int, footprint: int) -> float:
    """Measures the bytes that a copy reads and writes in a second.

    The copy spans `footprint` bytes, so that it gains as much from the caches as the operator does.
    """
    size = max(min(footprint, LARGER_THAN_CACHES) // (2 * threads), 2**16)
    repeats = max(1, _BYTES_IN_A_TRY // (2 * threads * size))

    def copy(source: np.ndarray, target: np.ndarray) -> float:
        for _ in range(repeats):
            np.copyto(target, source)
        return 2 * size * repeats

    pairs = np.ones((threads, 2, size), np.uint8)
    return _best_rate([functools.partial(copy, *pair) for pair in pairs])


def _best_rate(jobs: list[Callable[[], float]]) -> float:
    """Runs the jobs at once, each on a thread, and returns their best combined rate.

    A job must release the GIL, and return the amount of work that it did.
    """
    together = threading.Barrier(len(jobs))

    def timed(job: Callable[[], float]) -> tuple[float, float, float]:
        together.wait()
        return time.perf_counter(), job(), time.perf_counter()

    best = 0.0
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        for _ in range(_TRIES):
            starts, amounts, ends = zip(*pool.map(timed, jobs), strict=True)
            best = max(best, sum(amounts) / (max(ends) - min(starts)))
    return best
