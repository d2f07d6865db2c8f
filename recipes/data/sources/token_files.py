"""Token files as one stream of ids, read where they lie. Opening them takes no longer for more tokens."""

import functools
import hashlib
import itertools
import mmap
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import BadSample, InputError
from gacc.recipes.data import cache
from gacc.recipes.data.formats import tokens
from gacc.recipes.data.formats.detection import is_named_as_data
from gacc.recipes.data.formats.rows import Advance, Document
from gacc.recipes.data.formats.tokens import TokenFile
from gacc.recipes.settings import Data

SURVEYED = 1 << 24
"""The most ids that are all checked at the start. Of more, `_BLOCKS` blocks are, and the rest as they are read."""
_BLOCKS = 256
_BLOCK = 4096
_WHOLE_SURVEY_BLOCK = 1 << 20
_LARGEST_ID = 1 << 24
_COMPRESSED = re.compile(r"\.(bin|npy)\.(gz|zst|xz|bz2)$|\.npz$", re.IGNORECASE)

Ids = NDArray[Any]


def token_files_among(files: list[Path], data: Data, name: str) -> list[Path]:
    """The files that hold token ids. Scripts and notes of a tenth of their size may lie beside them, but no text."""
    if data.format:
        return files if data.format == "tokens" else []
    for file in files:
        if _COMPRESSED.search(file.name):
            raise InputError(f"{name}: {file} is compressed, and token files are read in place. Unpack it.")
    chosen = [file for file in files if tokens.is_token_file(file, data.token_dtype is not None)]
    if not chosen:
        return []
    others = sorted(set(files) - set(chosen))
    are_notes = 10 * _size(others) < _size(chosen)
    for file in others:
        if is_named_as_data(file) or not are_notes:
            raise InputError(
                f"{name} has both token files, such as {chosen[0]}, and text, such as {file}. Name the files of one "
                "kind, by a glob if they are several, or give each kind a source in data.mix."
            )
    return chosen


def _size(files: list[Path]) -> int:
    return sum(file.stat().st_size for file in files)


@functools.lru_cache(maxsize=256)  # Each map holds a file open.
def _mapped(file: TokenFile, _digest: str) -> Ids:
    """`_digest` is only part of the key, so that a file that was written anew is mapped anew."""
    with file.path.open("rb") as stream:
        pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    pages.madvise(mmap.MADV_RANDOM)  # Reading ahead of a shuffled sample would fetch many times its size.
    return np.frombuffer(pages, file.dtype, file.length, file.offset)


def _read(file: TokenFile, start: int, stop: int) -> Ids:
    return np.fromfile(file.path, file.dtype, stop - start, offset=file.offset + start * file.dtype.itemsize)


class TokenFiles:
    """A source whose tokens need no cache. `tokens[start:stop]` may span files."""

    def __init__(self, name: str, files: Sequence[TokenFile], lines: dict[str, str]) -> None:
        self.name = name
        self._files = files
        self._lines = lines
        self._firsts = [0, *itertools.accumulate(file.length for file in files)]
        self.size = self._firsts[-1]
        self.is_surveyed_whole = self.size <= SURVEYED
        self._limit = _LARGEST_ID
        self._why = "which is no token's. Check data.token_dtype."
        self.counts = np.zeros(0, np.int64)
        """How often each id occurs among those that were surveyed."""
        hashed = hashlib.sha256()
        for ids in self._survey():
            ids = ids.astype(np.uint32)
            found = np.bincount(ids, minlength=len(self.counts))
            found[: len(self.counts)] += self.counts
            self.counts = found
            hashed.update(ids.data)
        self.digest = cache.digest(self.size, hashed.hexdigest())
        """The same for the same ids, in any format and any number of files."""

    @property
    def tokens(self) -> "TokenFiles":
        return self

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> Ids:
        try:
            return self._between(span.start, span.stop, self._read_mapped)
        except (OSError, ValueError) as error:
            raise BadSample(f"{self.name} has changed or cannot be read: {error}. Restore it.") from None

    def _read_mapped(self, file: TokenFile, start: int, stop: int) -> Ids:
        return _mapped(file, self.digest)[start:stop]

    def require_ids_below(self, vocab_size: int, tokenizer: str) -> None:
        """Refuses a surveyed id that the model has no row for, and from now on any that is read."""
        self._limit = vocab_size
        self._why = (
            f"beyond the model's vocabulary of {vocab_size:,}. data.tokenizer must be the tokenizer that wrote the "
            f"file, and is {tokenizer}. For a file with no header, check data.token_dtype too."
        )
        if len(self.counts) > vocab_size:
            list(self._survey())  # It raises, and says where the id is.

    def describe(self) -> dict[str, str]:
        return self._lines

    def documents(self, advance: Advance) -> Iterator[Document]:
        raise InputError(
            f"{self.name} holds token ids, and no text to train a tokenizer on or rows to read. Token files are for "
            "language models on packed text, and data.tokenizer must name the tokenizer that wrote them."
        )

    def _survey(self) -> Iterator[Ids]:
        """All the ids, or blocks spread evenly from the first to the last. They are not mapped, to save memory."""
        if self.is_surveyed_whole:
            starts = list(range(0, self.size, _WHOLE_SURVEY_BLOCK))
            length = _WHOLE_SURVEY_BLOCK
        else:
            starts = [number * (self.size - _BLOCK) // (_BLOCKS - 1) for number in range(_BLOCKS)]
            length = _BLOCK
        try:
            for start in starts:
                yield self._between(start, min(start + length, self.size), _read)
        except BadSample as error:
            raise InputError(str(error)) from None

    def _between(self, start: int, stop: int, read: Callable[[TokenFile, int, int], Ids]) -> Ids:
        parts = []
        for number in range(bisect_right(self._firsts, start) - 1, bisect_right(self._firsts, stop - 1)):
            file = self._files[number]
            offset = self._firsts[number]
            first = max(start - offset, 0)
            ids = read(file, first, min(stop - offset, file.length))
            parts.append(ids)
            if int(ids.max()) >= self._limit or ids.min() < 0:
                place = int(np.argmax((ids < 0) | (ids >= self._limit)))
                raise BadSample(f"{file.path}: token {first + place + 1:,} has the id {ids[place]}, {self._why}")
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.int64, casting="unsafe")
