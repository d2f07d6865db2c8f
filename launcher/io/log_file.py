"""The run folder's `logs/gacc.log`: what the terminal showed, as plain lines.

Only `begin` makes the file, and every write opens it anew. So a folder that was taken back after bad input stays gone.
What a full disk has no room for is dropped.
"""

import contextlib
import faulthandler
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from gacc.launcher.io import run_folder
from gacc.launcher.io.text import printable

_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[0-~])")
_REDRAW = re.compile(r"\r|\x1b\[\d*A")
_MOST_WAITING = 1000


@dataclass
class _Log:
    path: Path | None = None
    copies: bool = True
    """Whether all that this process prints goes in. That holds on rank 0's machine: appends from several may mix."""
    waiting: deque[str] = field(default_factory=lambda: deque(maxlen=_MOST_WAITING))
    """What was printed before there was a folder."""
    open_line: str = ""
    is_redrawing: bool = False


_log: _Log | None = None


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Encloses one start of a run, from its command line to its last message."""
    global _log
    before = _log
    _log = _Log()
    try:
        yield
    finally:
        if _log.open_line:
            copy("\n")
        _log = before


def begin(run: Path, command: str) -> None:
    """Opens this start's part of the log. Call it with the folder locked."""
    if _log is None:
        return
    _log.path = run / run_folder.LOG
    with contextlib.suppress(OSError):
        _log.path.parent.mkdir(exist_ok=True)
        _log.path.touch()
    _append("".join(_log.waiting), heading=f"Started by {command}")


def join(run: Path | None, copies: bool) -> None:
    """Lets this process write in the log that another has begun."""
    if _log is not None:
        _log.path = None if run is None else run / run_folder.LOG
        _log.copies = copies and run is not None


def is_copying() -> bool:
    return _log is not None and _log.copies


def run() -> Path | None:
    """The run folder, if it has the log that this process writes in."""
    if _log is None or _log.path is None or not os.path.lexists(_log.path):
        return None
    return _log.path.parent.parent


def copy(text: str) -> None:
    """Takes text that is being printed. A library's bar, which redraws itself, is left out with its line feeds."""
    if _log is None or not _log.copies:
        return
    if "\n" not in text and _REDRAW.search(text):
        _log.open_line = ""
        _log.is_redrawing = True
        return
    if _log.is_redrawing and not text.strip():
        return
    _log.is_redrawing = False
    *lines, _log.open_line = (_log.open_line + text).split("\n")
    if lines:
        _append("".join(f"{_plain(line)}\n" for line in lines))


def add(text: str) -> None:
    """Adds whole lines that are not printed, from any process."""
    _append(f"{text}\n")


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """Copies what this process prints meanwhile, whichever rank it is."""
    log = _log or _Log()
    before = log.copies
    log.copies = True
    try:
        yield
    finally:
        log.copies = before


@contextlib.contextmanager
def catching_faults() -> Iterator[None]:
    """Has a crash in native code leave its stack in the log, in a rank that has no launcher of gacc's to report it."""
    with contextlib.ExitStack() as stack:
        if _log is not None and _log.path is not None and not faulthandler.is_enabled():
            with contextlib.suppress(OSError):
                descriptor = os.open(_log.path, os.O_WRONLY | os.O_APPEND)
                stack.callback(os.close, descriptor)
                faulthandler.enable(descriptor)
                stack.callback(faulthandler.disable)
        yield


def _plain(line: str) -> str:
    return _ESCAPE_CODE.sub("", line).rstrip("\r").rpartition("\r")[2].expandtabs().rstrip()


def _append(text: str, heading: str = "") -> None:
    if _log is None:
        return
    if _log.path is None:
        _log.waiting.append(text)
        return
    with contextlib.suppress(OSError), os.fdopen(os.open(_log.path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        is_empty = not os.fstat(file.fileno()).st_size
        if heading or is_empty:  # `run_files` knows the file by such a line. A full disk may have dropped the first.
            stamp = datetime.now().isoformat(" ", "milliseconds").replace(".", ",")
            gap = "" if is_empty else "\n"
            text = f"{gap}{stamp} INFO {heading or 'Continued'}\n{text}"
        file.write(printable(text).encode())
