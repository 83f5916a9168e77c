"""Times several sides in turns, and keeps the best time of each.

Taking turns means that a noisy machine slows all of them alike.
"""

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Name = TypeVar("Name")
# A turn runs for about the given seconds, and returns the shortest time that one run took.
Turn = Callable[[float], float]

TURNS = 4
_POLL, _MOST_POLLS = 0.005, 60


def turn_of(run: Callable[[], object]) -> Turn:
    def turn(seconds: float) -> float:
        best, end = math.inf, time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or best == math.inf:
            run()
            best = min(best, time.perf_counter() - start)
        wait_until_idle()
        return best

    return turn


def wait_until_idle() -> None:
    """Waits until this process has stopped using the CPU.

    Thread pools spin after their work is done, which would slow the next side.
    """
    for _ in range(_MOST_POLLS):
        before = time.process_time()
        time.sleep(_POLL)
        if time.process_time() - before < _POLL / 4:
            return


def race(turns: Mapping[Name, Turn], seconds: float) -> dict[Name, float]:
    """Gives each side about `seconds` in all, in alternating turns, and returns the best times."""
    best = dict.fromkeys(turns, math.inf)
    wait_until_idle()
    for number in range(TURNS):
        for name, turn in turns.items():
            # A side that is both slow and far behind skips its last turns, which would not change
            # the outcome.
            hopeless = number > 1 and best[name] > max(seconds, 10 * min(best.values()))
            if not hopeless:
                best[name] = min(best[name], turn(seconds / TURNS))
    return best
