"""Showing slow work: on a terminal a line that is erased afterwards, elsewhere a plain line now and then."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from gacc.launcher.io import footer, streams, text

T = TypeVar("T")

REDRAW_SECONDS = 0.25
LINE_SECONDS = 10.0
_BAR_WIDTH = 24
_ESTIMATED_FROM = 0.01
"""The share of the work from which its remaining time is shown. Before that, the estimate may be absurd."""


@dataclass(eq=False)
class _Work:
    title: str
    """Empty to show nothing."""
    total: int | None = None
    done: int = 0
    prints_lines: bool = False
    """Whether it reports its own progress where there is no terminal."""
    started: float = field(default_factory=time.monotonic)

    def line(self, width: int, encoding: str) -> str:
        seconds = time.monotonic() - self.started
        total = self.total  # Another thread may change it.
        if total is None:
            figures = f"... {text.duration(seconds)}" if seconds >= 1 else "..."
        else:
            share = min(self.done / total, 1)
            figures = f" {text.bar(share, min(_BAR_WIDTH, width // 4), encoding)} {share:.0%}"
            if share >= _ESTIMATED_FROM:
                figures += f"  {text.duration(seconds * (1 - share) / share)} left"
        return text.printable(text.one_line(self.title), encoding)[: max(width - len(figures), 1)] + figures


_open: list[_Work] = []
"""The work under way in this process. The innermost is shown."""
_said: set[str] = set()
_is_silent = False


@contextlib.contextmanager
def phase(title: str) -> Iterator[None]:
    """Names slow work of unknown length, as in `with phase("Reading the weights"):`. It is a decorator too.

    A terminal shows the title at once, with a clock. Elsewhere it is printed once, if the work takes long. Both go to
    standard error. Phases nest, and anything may be printed meanwhile.
    """
    with contextlib.nullcontext() if _is_silent else _shown(_Work(title)):
        yield


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A phase with a bar, which any rank shows. Yields the call that advances it."""
    done = 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        report(done, total)

    with measured(title) as report:
        yield advance


@contextlib.contextmanager
def measured(title: str) -> Iterator[Callable[[int, int], None]]:
    """Like `progress`, for work whose size shows only as it goes. Yields a call that takes the done and the total."""
    work = _Work(title, prints_lines=True)
    reported = work.started

    def report(done: int, total: int) -> None:
        nonlocal reported
        work.done = done
        work.total = max(total, 1)
        is_live = footer.is_live(sys.stderr)
        if work not in _open or time.monotonic() - reported < (REDRAW_SECONDS if is_live else LINE_SECONDS):
            return
        reported = time.monotonic()
        if is_live:
            _draw()
        else:
            streams.echo_stderr(f"gacc: {title}: {min(done / work.total, 1):.0%}")

    with _shown(work):
        yield report


def counted(items: Iterable[T], total: int) -> Iterator[T]:
    """Gives the innermost phase a bar, which advances with each of `total` items."""
    work = _open[-1] if _open and not _is_silent else _Work("")
    work.total = max(total, 1)
    work.done = 0
    work.started = time.monotonic()
    for item in items:
        yield item
        work.done += 1
    work.total = None


def starting(title: str) -> None:
    """Shows a line, with no clock, until the first phase of this process or of rank 0 takes its place."""
    if footer.is_live(sys.stderr) and not _is_silent:
        footer.show("phase", [f"{title}..."], streams.unwatched(sys.stderr))


def hidden() -> contextlib.AbstractContextManager[None]:
    """Shows nothing meanwhile, so that the line is free for the process that this one waits for."""
    return _shown(_Work(""))


@contextlib.contextmanager
def silenced(is_silent: bool) -> Iterator[None]:
    """Leaves the phases to another rank, whose lines this one erases before it prints."""
    global _is_silent
    before = _is_silent
    _is_silent = is_silent
    if is_silent:
        footer.close()
    try:
        with streams.watched(), footer.shared(is_silent):
            yield
    finally:
        _is_silent = before


@contextlib.contextmanager
def _shown(work: _Work) -> Iterator[None]:
    ended = threading.Event()
    clock = threading.Thread(target=_keep_time, args=(work, ended), name="gacc-phase", daemon=True)
    with streams.watched():
        _open.append(work)
        try:
            _draw()
            with contextlib.suppress(RuntimeError):  # With no memory for a thread, a save must still be made.
                clock.start()
            yield
        finally:
            ended.set()
            if clock.is_alive():
                clock.join()
            _open[:] = [each for each in _open if each is not work]
            _draw()


def _keep_time(work: _Work, ended: threading.Event) -> None:
    seconds = 0.0
    while not ended.wait(REDRAW_SECONDS):
        if _open[-1:] != [work]:
            continue
        seconds += REDRAW_SECONDS
        if footer.is_live(sys.stderr):
            _draw()
        elif work.title and not work.prints_lines and seconds > LINE_SECONDS and work.title not in _said:
            _said.add(work.title)
            with footer.still():
                streams.echo_stderr(f"gacc: {work.title}...")


def _draw() -> None:
    if not footer.is_live(sys.stderr):
        return
    terminal = streams.unwatched(sys.stderr)
    with footer.still():
        lines = [work.line(footer.width(terminal), terminal.encoding or "utf-8") for work in _open[-1:] if work.title]
        footer.show("phase", lines, terminal)


os.register_at_fork(after_in_child=_open.clear)
