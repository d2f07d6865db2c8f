"""Folders that are built once and never changed, however many ranks and jobs want them at a time."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import shutil
import socket
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.paths import expanded

log = logging.getLogger(__name__)

VERSION = 1
"""Part of every key. Raise it when the same input should give other files."""

_SIZES = "sizes.json"


def folder(chosen: str | None) -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gacc"
    return expanded(chosen or os.environ.get("GACC_CACHE") or shared).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *parts]).encode()).hexdigest()[:32]


def entry(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """`root/name`, filled by `build` if need be. The lock saves work; the rename is what makes it safe."""
    final = root / name
    if _is_sound(final):
        return final
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with _turn(final.with_suffix(".lock")) as is_alone:
            if not _is_sound(final):
                _build(final, build, is_alone)
    except OSError as error:
        raise InputError(
            f"Cannot fill the cache {root}: {error}. Set data.cache_dir or GACC_CACHE to a folder that can be "
            "written and has room."
        ) from None
    return final


def _build(final: Path, build: Callable[[Path], object], is_alone: bool) -> None:
    # On some shared file systems a lock holds on one machine only, so each clears only its own leftovers.
    prefix = f"{final.name}.{digest(socket.gethostname())[:8]}"
    for leftover in final.parent.glob(f"{prefix}.*") if is_alone else ():
        shutil.rmtree(leftover, ignore_errors=True)
    partial = final.with_name(f"{prefix}.{uuid.uuid4().hex}")
    partial.mkdir()
    try:
        build(partial)
        (partial / _SIZES).write_text(json.dumps({file.name: file.stat().st_size for file in partial.iterdir()}))
        for file in partial.iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        if final.exists() and not _is_sound(final):
            shutil.rmtree(final, ignore_errors=True)
        try:
            partial.rename(final)
        except OSError:
            if not _is_sound(final):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_sound(final: Path) -> bool:
    """False too if a file was cut short, or removed by a scratch disk's purge."""
    try:
        sizes = json.loads((final / _SIZES).read_text())
        return all((final / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[bool]:
    """Yields False where the file system has no locks. A lock ends with its process, however that ends."""
    with path.open("a") as file:
        try:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process, which is preparing the same text")
                fcntl.flock(file, fcntl.LOCK_EX)
            is_locked = True
        except OSError:
            is_locked = False
        yield is_locked
