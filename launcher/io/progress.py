"""Progress through some work: a bar on a terminal, elsewhere a line now and then. Quick work shows nothing."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.control import Control
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.segment import ControlType

from gacc.launcher.io.streams import echo_stderr
from gacc.launcher.io.text import printable

REDRAW_SECONDS = 0.25
LINE_SECONDS = 10.0


class _Meter:
    def __init__(self, title: str, total: int) -> None:
        self._title = printable(title)
        self._total = max(total, 1)
        self._done = 0
        console = Console(file=sys.stderr, force_terminal=sys.stderr.isatty())
        self._is_live = console.is_terminal and not console.is_dumb_terminal
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        # No refresh thread: loader workers fork from this process.
        self._bar = Progress(*columns, TimeRemainingColumn(), console=console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task(self._title, total=self._total)
        self._interval = REDRAW_SECONDS if self._is_live else LINE_SECONDS
        self._shown = time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._shown < self._interval:
            return
        self._shown = now
        if self._is_live:
            if not self._bar.live.is_started:  # The run's own bar may be on this line.
                self._bar.console.control(Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2)))
            self._bar.start()
            self._bar.console.show_cursor(True)  # A rank that is killed could not bring it back.
            self._bar.update(self._task, completed=self._done, refresh=True)
        else:
            echo_stderr(f"gacc: {self._title}: {self._done / self._total:.0%}")

    def close(self) -> None:
        if self._is_live:
            self._bar.stop()


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    with closing(_Meter(title, total)) as meter:
        yield meter.advance
