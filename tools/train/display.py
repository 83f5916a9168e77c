"""Prints results on standard output, and progress, notes and warnings on standard error."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ortgrad.tools.console import say, tell

LOG_INTERVAL = 10.0  # Seconds between lines of progress, where a bar cannot be drawn.

# A function that counts one unit of work as done, and shows a remark beside the bar.
Advance = Callable[[str], None]


class Display:
    def __init__(self, *, silent: bool = False) -> None:
        self._silent = silent
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[remark]}"),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
        )

    def result(self, line: str) -> None:
        self._echo(line, err=False)

    def note(self, line: str) -> None:
        self._echo(line, err=True)

    def warn(self, line: str) -> None:
        self.note(f"Warning: {line}")

    @contextlib.contextmanager
    def showing_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: self.warn(str(message))
            yield

    @contextlib.contextmanager
    def task(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Shows a task's progress, and yields the function that advances it. Tasks may nest."""
        bars, logged = self._bars, time.monotonic()
        outermost = bars.console.is_interactive and not bars.tasks and not self._silent
        task = bars.add_task(title, total=total, completed=done, remark="")

        def advance(remark: str) -> None:
            nonlocal done, logged
            done += 1
            bars.update(task, advance=1, remark=remark)
            if not bars.live.is_started and time.monotonic() - logged >= LOG_INTERVAL:
                logged = time.monotonic()
                self.note(f"{title} {done}/{total} {remark}".rstrip())

        try:
            with bars if outermost else contextlib.nullcontext():
                yield advance
        finally:
            bars.remove_task(task)

    def _echo(self, line: str, *, err: bool) -> None:
        if self._silent:
            return
        drawn = self._bars.live.is_started
        if drawn:
            self._bars.stop()
        # A closed pipe is ignored. Ctrl-C also ends a `tee` that reads our output, and the run must
        # still save its checkpoint.
        with contextlib.suppress(BrokenPipeError):
            (tell if err else say)(line)
        if drawn:
            self._bars.start()
