"""Preferences in the cache: a store of conversations with two more numbers for each row, and its samples."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.data.parts import flattened
from gacc.recipes.data.chat.forms import Conversation
from gacc.recipes.data.chat.store import Chats, Writer
from gacc.recipes.data.chat.tokens import Chat
from gacc.recipes.data.formats.rows import Document
from gacc.recipes.data.tokenised.store import Store, mapped
from gacc.recipes.settings import Data

_MARKS = "marks.bin"
"""For each row, a hash of its prompt, and then the number of its chosen sequences, or its label."""

Reply = Sequence[Chat]
"""A reply with its prompt. It is one sequence, unless it has several turns and the template rewrites earlier ones."""


class Pair(NamedTuple):
    chosen: Reply
    rejected: Reply


class Judged(NamedTuple):
    reply: Reply
    is_desirable: bool


def shared_lengths(chats: Sequence[Chat]) -> list[int]:
    """For each sequence, how many of its first inputs it can take from the first one. It keeps at least one."""
    first = chats[0].inputs()
    shared = [0]
    for chat in chats[1:]:
        inputs = chat.inputs()
        most = min(len(first), len(inputs) - 1)
        shared.append(int(np.append(first[:most] != inputs[:most], True).argmax()))
    return shared if all(shared[1:]) else [0] * len(chats)


class _MarkingWriter(Writer):
    def __init__(self, folder: Path, data: Data, vocab_size: int) -> None:
        super().__init__(folder, data, vocab_size)
        self._marks = (folder / _MARKS).open("wb")

    def close(self) -> None:
        super().close()
        self._marks.close()

    def _write_marked(self, chats: list[Chat], mark: int) -> None:
        prompt = chats[0].ids[: chats[0].prompt_length()]
        content = hashlib.blake2b(prompt.astype("<u4").data, digest_size=8).digest() + mark.to_bytes(8, "little")
        self._marks.write(content)
        self._hash.update(content)
        self._write(chats)


class PairWriter(_MarkingWriter):
    def __init__(self, folder: Path, data: Data, vocab_size: int) -> None:
        super().__init__(folder, data, vocab_size)
        self._sums["shared"] = 0

    def conversations_of(self, document: Document) -> Sequence[Conversation]:
        return list(document.record)

    def add(self, document: Document, encoded: list[list[Chat]]) -> None:
        if _are_equal(*encoded):
            self.note("equal", document.where)
            return
        limit = self._data.seq_len
        if self._data.overlong == "truncate" and _are_equal(*([chat.first(limit) for chat in x] for x in encoded)):
            self.note("equal once cut", document.where)
            return
        fitted = self._fitted(encoded, document.where)
        if not fitted:
            return
        chosen, rejected = fitted
        self._sums["shared"] += sum(shared_lengths(chosen + rejected))
        self._write_marked(chosen + rejected, len(chosen))

    def _why_empty(self, name: str) -> str:
        if "equal once cut" in self._noted:
            return f"{name}: no pair's replies differ within data.seq_len={self._data.seq_len}. Raise that."
        if list(self._noted) == ["equal"]:
            return f"{name}: the two replies of every pair are equal, so there is nothing to prefer."
        return super()._why_empty(name)


def _are_equal(chosen: Reply, rejected: Reply) -> bool:
    """False if they have nothing to learn, which is reported as that."""
    contents = [[chat.content() for chat in reply if chat.trained.any()] for reply in (chosen, rejected)]
    return bool(contents[0]) and contents[0] == contents[1]


class VerdictWriter(_MarkingWriter):
    def conversations_of(self, document: Document) -> Sequence[Conversation]:
        return [document.record.conversation]

    def add(self, document: Document, encoded: list[list[Chat]]) -> None:
        for chats in self._fitted(encoded, document.where):
            self._write_marked(chats, int(document.record.is_desirable))


def marks_of(store: Store) -> NDArray[np.uint64]:
    """[rows, 2]."""
    return mapped(store.folder / _MARKS, "<u8").reshape(-1, 2)


@dataclass(frozen=True)
class _Marked(Sequence[Any]):
    draws_nothing: ClassVar[bool] = True
    chats: Chats

    def __len__(self) -> int:
        return len(self.chats)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._sample(flattened([self.chats[index]]), int(self._marks[self.chats.rows[index]]))

    def _sample(self, chats: list[Chat], mark: int) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the mapped file, which a loader worker maps again."""
        return type(self), (self.chats,)

    @cached_property
    def _marks(self) -> NDArray[np.uint64]:
        return marks_of(self.chats.store)[:, 1]


class Pairs(_Marked):
    def _sample(self, chats: list[Chat], mark: int) -> Pair:
        return Pair(chats[:mark], chats[mark:])


class Verdicts(_Marked):
    def _sample(self, chats: list[Chat], mark: int) -> Judged:
        return Judged(chats, bool(mark))

    def desirable(self) -> int:
        """How many of the replies are."""
        return sum(int(self._marks[span.start : span.stop].sum()) for span in self.chats.rows.ranges)
