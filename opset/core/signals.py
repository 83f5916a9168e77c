"""Keeps signals out of work that must not be cut in half."""

import contextlib
import signal
import threading
from collections.abc import Collection, Iterator
from typing import Any


class Stopped(Exception):
    """Ends a run that has received a signal."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextlib.contextmanager
def signals_deferred(numbers: Collection[int]) -> Iterator[None]:
    """Calls Python's handlers of these signals only at the end of the block, as they may raise."""
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {n: each for n in numbers if in_main and callable(each := signal.getsignal(n))}
    pending: dict[int, Any] = {}
    try:
        for number in handlers:
            signal.signal(number, pending.setdefault)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)
