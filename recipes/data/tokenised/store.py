"""A tokenised source in the cache, mapped into memory."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

TOKENS = "tokens.bin"
ROWS = "rows.bin"
STARTS = "starts.bin"
LISTS = "lists.bin"
COUNTS = "counts.npy"
FACTS = "facts.json"

_BLOCK = 1 << 18


class LabelFacts(TypedDict):
    number: int
    """The label's number, in the order of first appearance."""
    rows: int
    first: str
    """The place where the label first appears, for messages."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = json.loads((folder / FACTS).read_text())
        self.facts: dict[str, Any] = facts
        self.digest: str = facts["digest"]
        """A digest of the ids and labels, so the way in which a file was saved does not change it."""
        self.documents: int = facts["documents"]
        self.labels: dict[str, LabelFacts] = facts["labels"]
        self.classes: list[str] = facts["classes"]
        """The labels in the order that the source declares, if it does."""
        self.tokens = mapped(folder / TOKENS, facts["dtype"])
        self.rows = mapped(folder / ROWS, "int64").reshape(-1, 2)
        """The place of each text's first token, and its label's number or, for a conversation, its length."""
        self.lists = mapped(folder / LISTS, "int32") if (folder / LISTS).exists() else np.empty(0, np.int32)
        """The numbers of all the rows' labels, one row after another, if a row may have several."""
        self.counts: NDArray[np.int64] = np.load(folder / COUNTS)
        """How often each id occurs."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the folder, so that a loader worker maps the files again instead of getting a copy of them."""
        return Store, (self.folder,)

    def starts(self) -> NDArray[np.int64]:
        """The place of each document's first token, in text that is packed."""
        return mapped(self.folder / STARTS, "int64")

    def blocks(self, spans: Iterable[Sequence[int]]) -> Iterator[NDArray[Any]]:
        """The ids from each start to its stop, in blocks. It reads the file, since mapped pages would stay resident."""
        dtype = self.tokens.dtype
        with (self.folder / TOKENS).open("rb") as file:
            for start, stop in spans:
                for at in range(start, stop, _BLOCK):
                    size = min(_BLOCK, stop - at) * dtype.itemsize
                    yield np.frombuffer(os.pread(file.fileno(), size, at * dtype.itemsize), dtype)


def id_type(vocab_size: int) -> np.dtype[Any]:
    """The smallest type that holds every id."""
    return np.min_scalar_type(max(vocab_size - 1, 1))


def mapped(path: Path, dtype: str) -> NDArray[Any]:
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
