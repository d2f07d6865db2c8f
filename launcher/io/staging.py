"""Writing files aside, so that their names and contents are known before any takes its place."""

import contextlib
import errno
import hashlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from gacc.launcher.io.files import atomic_path, file_lock

_NAME = re.compile(r"\.gacc-staging-[0-9a-f]{32}")


@contextlib.contextmanager
def staged(parent: Path) -> Iterator[Path]:
    """Yields a new, empty folder inside `parent`, and removes it afterwards."""
    top = parent / f".gacc-staging-{uuid.uuid4().hex}"
    (top / "files").mkdir(parents=True)
    try:
        with file_lock(top / "lock", lambda: None):
            yield top / "files"
    finally:
        shutil.rmtree(top, ignore_errors=True)


def clear_abandoned(parent: Path) -> None:
    """Removes the staging folders of processes that were killed."""

    def spare() -> NoReturn:
        raise BlockingIOError

    for top in parent.glob(".gacc-staging-*"):
        if _NAME.fullmatch(top.name):
            with contextlib.suppress(BlockingIOError), file_lock(top / "lock", spare):
                shutil.rmtree(top, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    """The files and links at any depth in `folder`."""
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def digest(path: Path) -> str | None:
    """The SHA-256 of a file, or of where a link points. None for anything else, and for what cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_symlink():
            return hashlib.sha256(b"link to " + bytes(path.readlink())).hexdigest()
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def blocker(folder: Path, name: str) -> Path | None:
    """A file that stands where `folder/name` needs a folder, if there is one."""
    for parent in Path(name).parents[:-1]:
        path = folder / parent
        if (path.exists() or path.is_symlink()) and not path.is_dir():
            return path
    return None


def move(source: Path, target: Path) -> None:
    """Renames a staged file. Where a link leads to another file system, it is copied there first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomic_path(target) as draft:
            shutil.move(source, draft)
