"""Folders that are built once and never changed, however many ranks and jobs want them at a time."""

import hashlib
import json
import logging
import os
import re
import shutil
import socket
import uuid
from collections.abc import Callable
from pathlib import Path

from gacc.launcher.errors import InputError
from gacc.launcher.io.files import expanded, file_lock
from gacc.recipes.data.cache import checksums

log = logging.getLogger(__name__)

VERSION = 1
"""The cache's version, which is part of every key and of the fingerprint in every checkpoint.

So it must not change: a key gains a part instead.
"""


def folder(chosen: str | None) -> Path:
    """The cache's folder, where `chosen` is `data.cache_dir`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gacc"
    return expanded(chosen or os.environ.get("GACC_CACHE") or default).absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *parts]).encode()).hexdigest()[:32]


def entry(root: Path, name: str, build: Callable[[Path], object]) -> Path:
    """`root/name`, filled by `build` if need be. The lock only saves work: an entry appears whole, by a rename."""
    final = root / name
    if checksums.is_sound(final):
        return final
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        waiting = "Waiting for another process, which is preparing the same text"
        with file_lock(final.with_suffix(".lock"), lambda: log.info(waiting)) as is_alone:
            if not checksums.is_sound(final):
                if (final / checksums.RECORD).exists():
                    log.warning("The cache entry %s is damaged, and is built again.", final)
                _build(final, build, is_alone)
    except OSError as error:
        raise InputError(
            f"Cannot fill the cache {root}: {error}. Set data.cache_dir or GACC_CACHE to a folder that can be "
            "written and has room."
        ) from None
    return final


def is_entry(path: Path) -> bool:
    """Whether `path` is an entry of a cache, its lock, or one that is being built."""
    found = re.fullmatch(r"([0-9a-f]{32})(\.lock|\.[0-9a-f]{8}\.[0-9a-f]{32})?", path.name)
    if found is None:
        return False
    return path.with_name(f"{found[1]}.lock").exists() or (path / checksums.RECORD).exists()


def _build(final: Path, build: Callable[[Path], object], is_alone: bool) -> None:
    # On some shared file systems a lock holds on one machine only, so each clears only its own leftovers.
    prefix = f"{final.name}.{digest(socket.gethostname())[:8]}"
    if is_alone:
        for leftover in final.parent.glob(f"{prefix}.*"):
            shutil.rmtree(leftover, ignore_errors=True)
    partial = final.with_name(f"{prefix}.{uuid.uuid4().hex}")
    partial.mkdir()
    try:
        build(partial)
        _sync(partial)  # First, since a network file system sets a file's time as it is written back.
        checksums.record(partial)
        _sync(partial)
        if final.exists() and not checksums.is_sound(final):
            shutil.rmtree(final, ignore_errors=True)
        try:
            partial.rename(final)
        except OSError:
            if not checksums.is_sound(final):
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _sync(folder: Path) -> None:
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
