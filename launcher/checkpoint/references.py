"""The log-probabilities of the model that a run started from, in memory and in the run folder's `reference/`.

A value is known by a hash of its tokens. So it serves any layout, order and mix of the data. Each file holds the values
of some seconds of work, and is named by the model that gave them and by its own digest.
"""

import hashlib
import logging
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.io import run_files, run_folder

log = logging.getLogger(__name__)

ENTRY = np.dtype([("key", "<i8"), ("value", "<f8")])
Entries = NDArray[Any]
NONE = np.empty(0, ENTRY)


class Origin(NamedTuple):
    """Which model the reference is. A checkpoint records it."""

    name: str
    """A digest of its weights and of the settings that shape it."""
    checksum: int
    """That of its trainable weights."""
    checkpoint: str | None
    """The checkpoint that gave its weights, if one did."""


class References:
    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.checkpoint: str | None = None
        """The checkpoint that was loaded last."""
        self._keys = np.empty(0, np.int64)
        self._values = np.empty(0, np.float64)
        self._recent: dict[int, float] = {}
        """The values that are not yet in the two sorted arrays."""

    def of(self, keys: Sequence[int]) -> NDArray[np.float64]:
        places, is_known = self._find(keys)
        assert is_known.all(), "the reference pass has left a sample out"
        return self._values[places]

    def has_all(self, keys: Sequence[int]) -> bool:
        _, is_known = self._find(keys)
        return all(known or key in self._recent for key, known in zip(keys, is_known, strict=True))

    def _find(self, keys: Sequence[int]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        wanted = np.array(keys, np.int64)
        places = self._keys.searchsorted(wanted)
        return places, self._keys.searchsorted(wanted, "right") > places

    def add(self, values: dict[int, float]) -> None:
        """A key keeps its first value. `of` sees the new ones after `settle`."""
        _, is_known = self._find(list(values))
        for (key, value), known in zip(values.items(), is_known, strict=True):
            if not known:
                self._recent.setdefault(key, value)

    def settle(self) -> Entries:
        """Returns the entries that were added since the last call."""
        entries = np.array(list(self._recent.items()), ENTRY)
        self._recent = {}
        self.extend(entries)
        return entries

    def extend(self, entries: Entries) -> None:
        keys = np.concatenate([self._keys, entries["key"]])
        order = keys.argsort(kind="stable")
        self._keys = keys[order]
        self._values = np.concatenate([self._values, entries["value"]])[order]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _files(run: Path, origin: Origin) -> list[Path]:
    return sorted((run / run_folder.REFERENCE).glob(f"{origin.name}-*.bin"))


def read(run: Path, origin: Origin) -> Entries:
    """All that a run keeps of that model. A damaged file is passed over, and its values are computed again."""
    contents = []
    for path in _files(run, origin):
        try:
            content = path.read_bytes()
        except OSError:
            content = b""
        if path.name.startswith(f"{origin.name}-{_digest(content)}"):
            contents.append(content)
        else:
            log.warning("%s is damaged, so it is not used.", path)
    return np.frombuffer(b"".join(contents), ENTRY)


def write(run: Path, origin: Origin, entries: Entries) -> None:
    """The first file of a model replaces those of an earlier start from another."""
    content = entries.tobytes()
    replaced = None if _files(run, origin) else run_folder.REFERENCE
    with run_files.adding(run, replaced) as draft:
        folder = draft / run_folder.REFERENCE
        folder.mkdir()
        (folder / f"{origin.name}-{_digest(content)}-{uuid.uuid4().hex[:8]}.bin").write_bytes(content)
