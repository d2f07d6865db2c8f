"""Lines at the foot of a terminal that are redrawn in place and then erased: the live view, and the present phase.

They stand below the cursor, which stays where ordinary output left it. So drawing never erases that output, a prompt
or another rank's lines, and any process can remove them. This loads quickly, since it gives a command's first sign.
"""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Literal, TextIO

Part = Literal["view", "phase"]

_ERASE_BELOW = "\x1b[J"
_DOWN = "\x1bD"
"""Scrolls if it must, and keeps the column, which a line feed would not."""
_SAVE_CURSOR = "\x1b7"
_RESTORE_CURSOR = "\x1b8"
_CROP = "\x1b[?7l"
_WRAP = "\x1b[?7h"
_PIPE_SECONDS = 0.2
"""Output to a pipe may yet reach this terminal, as through `tee`. It gets this long before lines are drawn."""


def is_live(stream: TextIO | None) -> bool:
    """Whether a stream is a terminal that can redraw."""
    return stream is not None and stream.isatty() and not _is_dumb()


def _is_dumb() -> bool:
    return os.environ.get("TERM") in ("dumb", "unknown")


def _is_background(terminal: TextIO | int) -> bool:
    """Whether a shell has given the terminal to another job."""
    try:
        return os.tcgetpgrp(terminal if isinstance(terminal, int) else terminal.fileno()) != os.getpgrp()
    except OSError:  # It is not this session's terminal, as under torchrun.
        return False


def width(stream: TextIO) -> int:
    with contextlib.suppress(OSError, ValueError):
        if "COLUMNS" not in os.environ:
            return os.get_terminal_size(stream.fileno()).columns or 80
    return shutil.get_terminal_size().columns


def room(stream: TextIO) -> int:
    """The width to fold lines to: a terminal's, and no limit for a file."""
    return width(stream) if is_live(stream) else sys.maxsize


class _Footer:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.parts: dict[Part, Sequence[str]] = {"view": (), "phase": ()}
        self.stream: TextIO | None = None
        self.is_drawn = False
        self.is_shared = False
        self.is_mid_line = False
        self.piped_at = -_PIPE_SECONDS

    def draw(self) -> None:
        lines = list(self.parts["view"])
        if not self.is_mid_line:  # An open line is a prompt, or the bar of a library, which may use the lines below.
            lines += self.parts["phase"]
        if not lines:
            self.erase()
        elif self.parts["view"] or self._has_the_terminal():
            room = f"{_DOWN * len(lines)}\x1b[{len(lines)}A"
            text = "\r\n".join(lines)
            self._send(f"{room}{_SAVE_CURSOR}{_CROP}\r\n{_ERASE_BELOW}{text}{_WRAP}{_RESTORE_CURSOR}")
            self.is_drawn = True

    def _has_the_terminal(self) -> bool:
        assert self.stream is not None
        return time.monotonic() - self.piped_at >= _PIPE_SECONDS and not _is_background(self.stream)

    def erase(self) -> None:
        if self.is_drawn:
            self._send(f"{_SAVE_CURSOR}\r\n{_ERASE_BELOW}{_RESTORE_CURSOR}")
            self.is_drawn = False

    def _send(self, codes: str) -> None:
        assert self.stream is not None
        if not self.stream.isatty():  # It has hung up. Codes left in the buffer would change the exit status.
            return
        with contextlib.suppress(OSError):
            self.stream.write(codes)
            self.stream.flush()


_footer = _Footer()


def show(part: Part, lines: Sequence[str], terminal: TextIO) -> None:
    """Replaces one part's lines, which must be printable."""
    with _footer.lock:
        _footer.parts[part] = lines
        if part == "view" or not _footer.parts["view"]:
            _footer.stream = terminal
        _footer.draw()


@contextlib.contextmanager
def lifted(stream: TextIO, text: str) -> Iterator[None]:
    """Takes the lines away while `text` is written to `stream`."""
    with _footer.lock:
        if _footer.is_shared and not _footer.is_mid_line:
            wipe()
        if not stream.isatty():
            _footer.piped_at = time.monotonic()
            if not _footer.parts["view"]:
                _footer.erase()
            yield
            return
        _footer.erase()
        yield
        _footer.is_mid_line = not text.endswith("\n")
        if not _footer.is_mid_line:
            _footer.draw()


@contextlib.contextmanager
def shared(is_shared: bool) -> Iterator[None]:
    """Says whether another process draws on this terminal meanwhile."""
    before = _footer.is_shared
    _footer.is_shared = is_shared
    try:
        yield
    finally:
        _footer.is_shared = before


def forget_output() -> None:
    """Forgets what was printed last. Output that nobody watched may have come since."""
    _footer.is_mid_line = False
    _footer.piped_at = -_PIPE_SECONDS


def still() -> contextlib.AbstractContextManager[object]:
    """Keeps other threads from drawing, printing and forking meanwhile."""
    return _footer.lock


def wipe() -> None:
    """Erases the lines, whichever process drew them. A signal handler may call it."""
    for descriptor in (2, 1):
        if os.isatty(descriptor) and not _is_dumb() and not _is_background(descriptor):
            with contextlib.suppress(OSError):
                os.write(descriptor, _ERASE_BELOW.encode())
            return


def close() -> None:
    """Erases the lines for good."""
    with _footer.lock:
        _footer.parts = {"view": (), "phase": ()}
        _footer.erase()


def _start_afresh() -> None:
    global _footer
    _footer = _Footer()


# A fork waits for a drawing thread, which holds the stream's own lock too. The child has no lines of its own.
os.register_at_fork(
    before=lambda: _footer.lock.acquire(), after_in_parent=lambda: _footer.lock.release(), after_in_child=_start_afresh
)
