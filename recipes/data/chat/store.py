"""Conversations in the cache: a `Store` whose rows are conversations, with a file of what each token is for."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.data.parts import Parts
from gacc.launcher.errors import InputError
from gacc.launcher.io.progress import progress
from gacc.recipes.data.chat.forms import Conversation
from gacc.recipes.data.chat.messages import Message
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.template import Runaway
from gacc.recipes.data.chat.tokens import MARGIN, Chat
from gacc.recipes.data.formats import rows
from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.tokenised import store
from gacc.recipes.data.tokenised.tokenising import BATCH_CHARACTERS, on_threads
from gacc.recipes.data.tokenizers.tokenizer import Ids
from gacc.recipes.settings import Data

USES = "trained.bin"
"""A byte for each token. `_STARTS` opens a further sequence. From `_STOPS` up, it says which stop id to predict."""
_CONTEXT, _TRAINED, _STARTS, _STOPS = range(4)

Sample = Chat | Parts
"""A conversation, as one sequence or as several."""
_Batch = tuple[list[rows.Document], list[Sequence[Any]]]
"""Some rows, and the rendered sequences of each conversation in them."""


class Encodes(Protocol):
    def stop_ids(self) -> list[int]: ...

    def prompt(self, turns: Sequence[Message]) -> list[int]: ...

    def render(self, conversation: Conversation) -> Sequence[Any] | None:
        """Sequences that each have a `text`. None for a row that is marked as not to be learnt."""

    def encode(self, conversations: Sequence[Sequence[Any]]) -> list[list[Chat]]: ...


def prepare(source: Source, encoder: Encodes, writer: "Writer") -> None:
    """Streams a source's rows to `writer`."""

    def encode(batch: _Batch) -> tuple[list[rows.Document], list[list[Chat]]]:
        documents, conversations = batch
        return documents, encoder.encode(conversations)

    with progress(f"Tokenising {source.name}", source.size) as advance, closing(writer):
        for documents, conversations in on_threads(encode, _batches(source.documents(advance), encoder, writer)):
            encoded = iter(conversations)
            for document in documents:
                writer.add(document, [next(encoded) for _ in writer.conversations_of(document)])
    writer.finish(source.name)


def _batches(documents: Iterable[rows.Document], encoder: Encodes, writer: "Writer") -> Iterator[_Batch]:
    kept: list[rows.Document] = []
    conversations: list[Sequence[Any]] = []
    characters = 0
    for document in documents:
        if document.record is None:
            raise InputError(
                f"{document.where} is plain text, which holds no conversations. For rows, give the file an ending "
                "such as .jsonl, or set data.format. To train on text as it stands, use +recipe=llama or +recipe=hf."
            )
        try:
            rendered = [encoder.render(each) for each in writer.conversations_of(document)]
        except (Refused, Runaway) as problem:
            raise InputError(f"{document.where}: {problem}") from None
        learnt = [sequences for sequences in rendered if sequences is not None]
        if len(learnt) < len(rendered):
            writer.note("marked", document.where)
            continue
        for sequence in itertools.chain.from_iterable(learnt):
            rows.require_whole_characters(sequence.text, document.where)
            characters += len(sequence.text)
        kept.append(document)
        conversations += learnt
        if characters >= BATCH_CHARACTERS:
            yield kept, conversations
            kept = []
            conversations = []
            characters = 0
    yield kept, conversations


class Writer:
    """Writes a store in which a row is one conversation."""

    def __init__(self, folder: Path, data: Data, vocab_size: int) -> None:
        self._folder = folder
        self._data = data
        self._dtype = store.id_type(vocab_size)
        self._files = [(folder / name).open("wb") for name in (store.TOKENS, USES, store.ROWS)]
        self._hash = hashlib.sha256()
        self._counts = np.zeros(vocab_size, np.int64)
        self._sums = dict.fromkeys(("documents", "sequences", "tokens", "trained", "squares"), 0)
        self._stops: list[int] = []
        self._noted: dict[str, tuple[int, str]] = {}
        """By what became of them, a number of conversations and the place of the first."""

    def close(self) -> None:
        for file in self._files:
            file.close()

    def conversations_of(self, document: rows.Document) -> Sequence[Conversation]:
        return [document.record]

    def note(self, fate: str, where: str) -> None:
        count, first = self._noted.get(fate, (0, where))
        self._noted[fate] = count + 1, first

    def add(self, document: rows.Document, encoded: list[list[Chat]]) -> None:
        """Takes the sequences of each of `conversations_of(document)`."""
        for chats in self._fitted(encoded, document.where):
            if len(chats) > 1:
                self.note("split", document.where)
            self._write(chats)

    def _fitted(self, encoded: list[list[Chat]], where: str) -> list[list[Chat]]:
        """A row's conversations within `seq_len`, without the sequences that train nothing. Empty if it is dropped."""
        length = max((len(chat.ids) for chats in encoded for chat in chats), default=0)
        if length > self._data.seq_len:
            return self._within_limit(encoded, length, where)
        kept = [[chat for chat in chats if chat.trained.any()] for chats in encoded]
        if not all(kept):
            raise InputError(f"{where}: there is nothing to learn, since the template writes no reply. Mend the row.")
        return kept

    def _within_limit(self, encoded: list[list[Chat]], length: int, where: str) -> list[list[Chat]]:
        limit = self._data.seq_len
        if self._data.overlong == "error":
            at_least = "at least " if length > limit + MARGIN else ""  # The rest may not have been tokenised.
            raise InputError(
                f"{where}: the conversation has {at_least}{length:,} tokens, and data.seq_len={limit}. Raise that, "
                "or set data.overlong to truncate or drop."
            )
        if self._data.overlong == "drop":
            self.note("dropped", where)
            return []
        kept = [[chat.first(limit) for chat in chats if chat.trained[:limit].any()] for chats in encoded]
        self.note("cut" if all(kept) else "emptied", where)
        return kept if all(kept) else []

    def _write(self, chats: list[Chat]) -> None:
        if len(chats) == 1 and chats[0].labels is None:
            ids = chats[0].ids
            uses = chats[0].trained.view(np.uint8)
        else:
            ids = np.concatenate([chat.ids for chat in chats])
            uses = np.concatenate([self._uses(chat, number) for number, chat in enumerate(chats)])
        row = np.array([self._sums["tokens"], len(ids)], np.int64)
        contents = ids.astype(self._dtype).data, uses.data, row.data
        for file, content in zip(self._files, contents, strict=True):
            file.write(content)
            self._hash.update(content)
        np.add.at(self._counts, ids, 1)
        self._sums["documents"] += 1
        for chat in chats:
            self._sums["sequences"] += 1
            self._sums["tokens"] += len(chat.ids)
            self._sums["trained"] += int(np.count_nonzero(chat.trained))
            self._sums["squares"] += len(chat.ids) ** 2

    def _uses(self, chat: Chat, number: int) -> NDArray[np.uint8]:
        uses = chat.trained.astype(np.uint8)
        uses[0] = _STARTS if number else _CONTEXT
        if chat.labels is not None:
            for place in np.flatnonzero(chat.labels != chat.ids):
                stop = int(chat.labels[place])
                if stop not in self._stops:
                    self._stops.append(stop)
                    self._hash.update(str(stop).encode())
                uses[place] = _STOPS + self._stops.index(stop)
                self._counts[stop] += 1
        return uses

    def finish(self, name: str) -> None:
        if not self._sums["documents"]:
            raise InputError(self._why_empty(name))
        np.save(self._folder / store.COUNTS, self._counts)
        facts = {"dtype": self._dtype.name, "digest": self._hash.hexdigest(), "labels": {}, "classes": []}
        own = {"noted": self._noted, "stops": self._stops}
        (self._folder / store.FACTS).write_text(json.dumps(facts | self._sums | own))

    def _why_empty(self, name: str) -> str:
        overlong = sum(count for fate, (count, _) in self._noted.items() if fate != "marked")
        if overlong:
            return (
                f"{name}: all its {overlong:,} conversations are dropped, for being longer than "
                f"data.seq_len={self._data.seq_len} or having nothing to learn within it. Raise that."
            )
        if self._noted:
            return (
                f"{name}: every row is marked as not to be learnt, as by `label: false` or `weight: 0`. If the field "
                "means something else, name it in data.ignore_fields."
            )
        return f"{name} is empty. Give a file with conversations in it."


@dataclass(frozen=True)
class Chats(Sequence[Sample]):
    """Some of a store's conversations."""

    draws_nothing: ClassVar[bool] = True
    store: store.Store
    rows: ChainedRanges

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start, length = self.store.rows[self.rows[index]]
        ids = self.store.tokens[start : start + length]
        uses = self._uses[start : start + length]
        if uses.max() <= _TRAINED:
            return Chat(ids, uses.view(np.bool_))
        starts = np.flatnonzero(uses == _STARTS)
        chats = list(map(self._chat, np.split(ids, starts), np.split(uses, starts)))
        return chats[0] if len(chats) == 1 else Parts(chats)

    def _chat(self, ids: Ids, uses: NDArray[np.uint8]) -> Chat:
        stops = uses >= _STOPS
        labels = ids.copy()
        labels[stops] = np.take(self.store.facts["stops"], uses[stops] - _STOPS)
        return Chat(ids, stops | (uses == _TRAINED), labels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the mapped file, which a loader worker maps again."""
        return Chats, (self.store, self.rows)

    @cached_property
    def _uses(self) -> Any:
        return store.mapped(self.store.folder / USES, "uint8")
