"""Conversations in the cache: a `Store` whose rows are conversations, with a file of which tokens are learnt."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gacc.launcher.errors import InputError
from gacc.recipes.chat.encoding import Chat, Encoder, Rendered
from gacc.recipes.chat.template import Refused
from gacc.recipes.settings import Data
from gacc.recipes.text import store
from gacc.recipes.text.formats import rows
from gacc.recipes.text.progress import progress
from gacc.recipes.text.samples import ChainedRanges
from gacc.recipes.text.sources import Source
from gacc.recipes.text.tokenising import BATCH_CHARACTERS, on_threads

TRAINED = "trained.bin"
RULES = 1
"""The version of the rules that turn conversations into tokens. It is part of their name in the cache."""

_Batch = tuple[list[str], list[Rendered]]
"""Each conversation's file and line, and its text."""


def prepare(source: Source, encoder: Encoder, data: Data, vocab_size: int, folder: Path) -> None:
    """Streams a source's conversations into `folder`."""
    with ExitStack() as stack:
        advance = stack.enter_context(progress(f"Tokenising {source.name}", source.size))
        writer = _Writer(folder, data, vocab_size, stack)
        batches = _batches(source.documents(advance), encoder, data)
        for places, chats in on_threads(lambda batch: (batch[0], encoder.encode(batch[1])), batches):
            for where, chat in zip(places, chats, strict=True):
                writer.add(chat, where)
    writer.finish(source.name)


def _batches(documents: Iterable[rows.Document], encoder: Encoder, data: Data) -> Iterator[_Batch]:
    places, texts, characters = [], [], 0
    for document in documents:
        if document.record is None:
            raise InputError(
                f"{document.where} is plain text, which holds no conversations. For rows, give the file an ending "
                "such as .jsonl, or set data.format. To train on text as it stands, use +recipe=llama or +recipe=hf."
            )
        try:
            rendered = encoder.render(document.record, data.train_on)
        except Refused as problem:
            raise InputError(f"{document.where}: {problem}. Mend or remove the row.") from None
        if len(rendered.text) > rows.MAX_ROW_CHARACTERS:
            raise rows.too_long(document.where)
        rows.require_whole_characters(rendered.text, document.where)
        places.append(document.where)
        texts.append(rendered)
        if (characters := characters + len(rendered.text)) >= BATCH_CHARACTERS:
            yield places, texts
            places, texts, characters = [], [], 0
    yield places, texts


class _Writer:
    def __init__(self, folder: Path, data: Data, vocab_size: int, stack: ExitStack) -> None:
        self._folder, self._data = folder, data
        self._dtype = np.min_scalar_type(max(vocab_size - 1, 1))
        self._files = [stack.enter_context((folder / name).open("wb")) for name in (store.TOKENS, TRAINED, store.ROWS)]
        self._hash, self._counts = hashlib.sha256(), np.zeros(vocab_size, np.int64)
        self._sums = dict.fromkeys(("documents", "tokens", "trained", "squares"), 0)
        self._overlong: dict[str, tuple[int, str]] = {}
        """By what became of them, the number of conversations above the limit, and the place of the first."""

    def add(self, chat: Chat, where: str) -> None:
        limit = self._data.seq_len
        if not chat.trained.any():
            raise InputError(f"{where}: there is nothing to learn, since the template writes no reply. Mend the row.")
        if len(chat.ids) > limit:
            if self._data.overlong == "error":
                raise InputError(
                    f"{where}: the conversation has {len(chat.ids):,} tokens, and data.seq_len={limit}. Raise that, "
                    "or set data.overlong to truncate or drop."
                )
            chat = Chat(chat.ids[:limit], chat.trained[:limit])
            fate = "dropped" if self._data.overlong == "drop" else "cut" if chat.trained.any() else "emptied"
            count, first = self._overlong.get(fate, (0, where))
            self._overlong[fate] = count + 1, first
            if fate != "cut":
                return
        length = len(chat.ids)
        row = np.array([self._sums["tokens"], length], np.int64)
        for file, content in zip(self._files, (chat.ids.astype(self._dtype), chat.trained, row), strict=True):
            file.write(content.data)
            self._hash.update(content.data)
        np.add.at(self._counts, chat.ids, 1)
        for name, more in zip(self._sums, (1, length, int(chat.trained.sum()), length**2), strict=True):
            self._sums[name] += more

    def finish(self, name: str) -> None:
        if not self._sums["documents"]:
            count = sum(count for count, _ in self._overlong.values())
            raise InputError(
                f"{name}: all its {count:,} conversations are dropped, for being longer than "
                f"data.seq_len={self._data.seq_len} or having nothing to learn within it. Raise that."
                if count
                else f"{name} is empty. Give a file with conversations in it."
            )
        np.save(self._folder / store.COUNTS, self._counts)
        facts = {"dtype": self._dtype.name, "digest": self._hash.hexdigest(), "labels": {}, "classes": []}
        (self._folder / store.FACTS).write_text(json.dumps(facts | self._sums | {"overlong": self._overlong}))


@dataclass(frozen=True)
class Chats(Sequence[Chat]):
    """Some of a store's conversations."""

    store: store.Store
    rows: ChainedRanges

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, length = self.store.rows[self.rows[index]]
        return Chat(self.store.tokens[start : start + length], self._trained[start : start + length])

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the mapped file, which a loader worker maps again."""
        return Chats, (self.store, self.rows)

    @cached_property
    def _trained(self) -> Any:
        return store.mapped(self.store.folder / TRAINED, "bool")
