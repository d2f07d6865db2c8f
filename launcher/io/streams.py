"""Writing to a terminal or log that may be gone or full, with users' text kept as text."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from gacc.launcher.io import footer, log_file
from gacc.launcher.io.text import printable


def echo(text: str = "") -> None:
    """Prints a command's answer."""
    print(printable(text, sys.stdout.encoding or "utf-8"), flush=True)


def echo_stderr(text: str) -> None:
    """Prints a line on standard error. Nothing depends on its arriving."""
    try:
        print(printable(text, sys.stderr.encoding or "utf-8"), file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def echo_hint(text: str) -> None:
    """Prints lines that follow a run's report. Nothing depends on their arriving."""
    try:
        echo(text)
    except OSError:
        discard(sys.stdout)


def discard(stream: TextIO) -> None:
    """Sends all further output nowhere. Python would otherwise fail to flush it on exit, and end with status 120."""
    with Path(os.devnull).open("wb") as null, contextlib.suppress(OSError):
        os.dup2(null.fileno(), stream.fileno())


class _Watched:
    """A stream whose text stays clear of the terminal's footer, and also goes in the run's log."""

    def __init__(self, stream: TextIO) -> None:
        self.unwatched = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwatched, name)

    def write(self, text: str) -> int:
        if not text:
            return self.unwatched.write(text)
        with footer.lifted(self.unwatched, text):
            log_file.copy(text)
            return self.unwatched.write(text)


def watch(stream: TextIO) -> TextIO:
    return stream if isinstance(stream, _Watched) else cast(TextIO, _Watched(stream))


def unwatched(stream: TextIO) -> TextIO:
    return stream.unwatched if isinstance(stream, _Watched) else stream


_is_watching = False


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Watches all that Python prints meanwhile, whether gacc, a library or the user's code prints it."""
    global _is_watching
    if _is_watching or None in (sys.stdout, sys.stderr):
        yield
        return
    _is_watching = True
    footer.forget_output()
    try:
        with contextlib.redirect_stdout(watch(sys.stdout)), contextlib.redirect_stderr(watch(sys.stderr)):
            yield
    finally:
        _is_watching = False


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "gacc: warning: " if record.levelno >= logging.WARNING else "gacc: "
        echo_stderr(prefix + self.format(record))


def log_to_stderr(level: int = logging.WARNING) -> None:
    """Prints the log messages that no run's display takes."""
    logging.lastResort = _StderrHandler(level)
    logging.getLogger("gacc").setLevel(level)


class BestEffortStream:
    """A stream whose errors do not stop training: what cannot be written is dropped, with one warning."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            is_first = not self._failed
            self._failed = True  # Before the warning, which may come back to this stream.
            if is_first and not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
                echo_stderr(f"gacc: warning: the output cannot be written ({error.strerror}). Training goes on.")
        return len(text)

    def flush(self) -> None:
        """Does nothing, since `write` flushes."""

    def release(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            discard(self._stream)
