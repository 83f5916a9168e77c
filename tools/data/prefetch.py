"""Prepares results ahead of their use, on other threads."""

import collections
import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ortgrad.opset.core.machine import usable_cpus

# Each thread holds a batch in memory, and more of them would mostly wait for Python's lock.
MOST_BATCH_THREADS = 4

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@contextlib.contextmanager
def prefetched(
    prepare: Callable[[_Item], _Result], items: Iterable[_Item], threads: int | None = None
) -> Iterator[Iterator[_Result]]:
    """Yields an iterator of `prepare(item)` for each item in order.

    Each thread works one item ahead, and one more result may wait. An exception is raised in the
    place of its result. Leaving the block drops the rest.
    """
    threads = threads or min(usable_cpus(), MOST_BATCH_THREADS)
    pool = concurrent.futures.ThreadPoolExecutor(threads, "ortgrad-data")
    submitted = (pool.submit(prepare, item) for item in items)
    pending = collections.deque[concurrent.futures.Future[_Result]]()

    def results() -> Iterator[_Result]:
        while pending:
            concurrent.futures.wait([pending[0]])
            pending.extend(itertools.islice(submitted, 1))
            yield pending.popleft().result()

    try:
        pending.extend(itertools.islice(submitted, threads + 1))
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
