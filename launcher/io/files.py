"""Paths as users type them, atomic writes and file locks."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from gacc.launcher.io import progress


def expanded(path: str | Path) -> Path:
    """Expands `~`. As in a shell, `~name` stays as it is when there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def as_typed(path: Path) -> str:
    """An absolute path as a command's argument: from the working directory, if it lies under that."""
    try:
        text = str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
    return f"./{text}" if text.startswith(("-", "~")) else text


@contextlib.contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path that then replaces `path`, so that a killed process leaves the old file or the new.

    Its name is new, so it is neither a user's file nor another writer's.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def file_lock(path: Path, on_busy: Callable[[], object]) -> Iterator[bool]:
    """Locks `path`, and yields False where that cannot be done. If it is held, calls `on_busy` and then waits."""
    lock = FileLock(path, fallback_to_soft=False)  # A soft lock would outlive a killed process.
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_busy()
        with progress.hidden():
            lock.acquire()
    except OSError:
        pass
    try:
        yield lock.is_locked
    finally:
        lock.release()
