"""Noticing that a cache entry has changed, without reading all of it at every start."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

RECORD = "checksums.json"
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14


def record(folder: Path) -> None:
    facts = {file.name: [_sampled(file), _whole(file), file.stat().st_mtime_ns] for file in folder.iterdir()}
    (folder / RECORD).write_text(json.dumps(facts))


def is_sound(folder: Path) -> bool:
    """Whether a cache entry's files match their recorded checksums.

    Every file's size and samples must match, and the whole of one that has been written to or copied.
    """
    try:
        for name, (sampled, whole, written) in json.loads((folder / RECORD).read_text()).items():
            if _sampled(file := folder / name) != sampled:
                return False
            if (status := file.stat()).st_mtime_ns != written:
                if _whole(file) != whole:
                    return False
                with contextlib.suppress(OSError):  # So that the next start need not read it.
                    os.utime(file, ns=(status.st_atime_ns, written))
    except (OSError, ValueError):
        return False
    return True


def _sampled(file: Path) -> str:
    """A digest of the size and of 1 MiB, spread evenly over the file."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for start in [*range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)), max(size - _SAMPLE_BYTES, 0)]:
            digest.update(os.pread(stream.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()


def _whole(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
