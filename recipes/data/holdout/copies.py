"""Finding the documents, or rows, of a source that have the same tokens."""

import hashlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.recipes.data import cache
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.rules import Rules
from gacc.recipes.data.tokenised.store import TOKENS, Store, mapped

Places = NDArray[np.int64]
_Read = Callable[[int, int], NDArray[Any]]

_KEYS = "keys.bin"
_REPEATS = "repeats.bin"
_BLOCK = 1 << 18


@dataclass(frozen=True)
class Documents:
    """A source's documents, each known by a hash of its ids."""

    starts: Places
    """The place of each one's first token. It reaches up to the next one's."""
    tokens: int
    keys: NDArray[np.uint64]
    repeats: Places
    """The documents that are copies of earlier ones, in order."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def distinct(self) -> int:
        return len(self) - len(self.repeats)

    def distinct_at(self, places: Places) -> Places:
        """Turns indices among the distinct documents into indices among all of them."""
        distinct_before = self.repeats - np.arange(len(self.repeats))
        return places + np.searchsorted(distinct_before, places, "right")

    def spans(self, documents: Places) -> Places:
        """The start and the stop of each one's tokens, as [documents, 2]."""
        is_last = documents + 1 == len(self)
        stops = np.where(is_last, self.tokens, self.starts[np.where(is_last, 0, documents + 1)])
        return np.stack([self.starts[documents], stops], axis=1)

    def find(self, keys: Collection[int]) -> Places:
        """The documents that have any of these keys, in order."""
        if not keys:
            return np.empty(0, np.int64)
        wanted = np.sort(np.fromiter(keys, np.uint64))
        found = []
        for start in range(0, len(self), _BLOCK):
            block = self.keys[start : start + _BLOCK]
            nearest = wanted[np.searchsorted(wanted, block) % len(wanted)]
            found.append(start + np.flatnonzero(nearest == block))
        return np.concatenate(found)


def of_store(store: Store, starts: Places, separator: Sequence[int], cache_folder: Path) -> Documents:
    """The documents of a store. They are hashed once, into the cache."""
    dtype = store.tokens.dtype

    def build(folder: Path) -> None:
        with (store.folder / TOKENS).open("rb") as file:

            def read(start: int, stop: int) -> NDArray[Any]:
                content = os.pread(file.fileno(), (stop - start) * dtype.itemsize, start * dtype.itemsize)
                return np.frombuffer(content, dtype)

            keys = _keys(read, starts, len(store.tokens), separator)
        keys.tofile(folder / _KEYS)
        _repeats(keys).tofile(folder / _REPEATS)

    folder = cache.entry(cache_folder, f"copies/{store.folder.name}", build)
    return Documents(starts, len(store.tokens), mapped(folder / _KEYS, "uint64"), mapped(folder / _REPEATS, "int64"))


def of_keys(starts: Places, tokens: int, keys: NDArray[np.uint64]) -> Documents:
    """Documents that are known by other hashes than those of all their ids."""
    return Documents(starts, tokens, keys, _repeats(keys))


def of_token_files(files: TokenFiles, rules: Rules) -> Documents | None:
    """The documents of token files, by the tokens that open or close one. None if the files are too large to read."""
    if not files.is_surveyed_whole:
        return None
    ids = files[0 : files.size]
    if rules.separator:
        is_end = ids == rules.separator[-1]
        later_starts = np.flatnonzero(is_end[:-1] & ~is_end[1:]) + 1
    elif rules.opening:
        later_starts = np.flatnonzero(ids[1:] == rules.opening[0]) + 1
    else:
        later_starts = np.empty(0, np.int64)
    starts = np.concatenate([[0], later_starts])
    keys = _keys(lambda start, stop: ids[start:stop], starts, files.size, rules.separator)
    return of_keys(starts, files.size, keys)


def _keys(read: _Read, starts: Places, tokens: int, separator: Sequence[int]) -> NDArray[np.uint64]:
    """A hash of each document, whatever the type of its ids. It leaves out the separator, which the last may lack."""

    def hashes() -> Iterator[int]:
        for start, stop in itertools.pairwise(itertools.chain(map(int, starts), [tokens])):
            body_stop = max(stop - len(separator), start)
            if separator and read(body_stop, stop).tolist() != list(separator):
                body_stop = stop
            hashed = hashlib.blake2b(digest_size=8)
            for at in range(start, body_stop, _BLOCK):
                hashed.update(read(at, min(at + _BLOCK, body_stop)).astype("<u4").data)
            yield int.from_bytes(hashed.digest())

    return np.fromiter(hashes(), np.uint64, len(starts))


def _repeats(keys: NDArray[np.uint64]) -> Places:
    order = np.argsort(keys, kind="stable")
    in_order = keys[order]
    return np.sort(order[1:][in_order[1:] == in_order[:-1]])
