"""Noticing that a cache entry has changed, without reading all of it at every start."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

RECORD = "checksums.json"
_SAMPLES = 64
_SAMPLE_BYTES = 1 << 14


def record(folder: Path) -> None:
    facts = {file.name: [_sampled(file), _whole(file), file.stat().st_mtime_ns] for file in folder.iterdir()}
    (folder / RECORD).write_text(json.dumps(facts))


def is_sound(folder: Path) -> bool:
    """Whether a cache entry's files match their recorded checksums.

    Every file's size and samples must match, and the whole of one that has been written to or copied.
    """
    try:
        recorded = json.loads((folder / RECORD).read_text())
        return all(_matches(folder / name, *facts) for name, facts in recorded.items())
    except (OSError, ValueError, TypeError):
        return False


def _matches(file: Path, sampled: str, whole: str, written_ns: int) -> bool:
    if _sampled(file) != sampled:
        return False
    status = file.stat()
    if status.st_mtime_ns == written_ns:
        return True
    if _whole(file) != whole:
        return False
    with contextlib.suppress(OSError):  # With its time restored, the next start need not read it.
        os.utime(file, ns=(status.st_atime_ns, written_ns))
    return True


def _sampled(file: Path) -> str:
    """A digest of the size and of 1 MiB, spread evenly over the file."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    step = max(size // _SAMPLES, _SAMPLE_BYTES)
    last_start = max(size - _SAMPLE_BYTES, 0)
    with file.open("rb") as stream:
        for start in [*range(0, size, step), last_start]:
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def _whole(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
