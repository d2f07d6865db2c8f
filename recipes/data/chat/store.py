"""Conversations in the cache: a `Store` whose rows are conversations, with a file of what each token is for."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.data.parts import Parts
from gacc.launcher.errors import InputError
from gacc.recipes.data.chat.forms import Conversation
from gacc.recipes.data.chat.refusal import Refused
from gacc.recipes.data.chat.template import Runaway
from gacc.recipes.data.chat.tokens import MARGIN, Chat
from gacc.recipes.data.formats import rows
from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.sources.progress import progress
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
_Batch = tuple[list[str], list[Sequence[Any]]]
"""Each conversation's file and line, and its rendered sequences."""


class Encodes(Protocol):
    def stop_ids(self) -> list[int]: ...

    def prompt(self, text: str) -> list[int]: ...

    def render(self, conversation: Conversation) -> Sequence[Any] | None:
        """Sequences that each have a `text`. None for a row that is marked as not to be learnt."""

    def encode(self, conversations: Sequence[Sequence[Any]]) -> list[list[Chat]]: ...


def prepare(source: Source, encoder: Encodes, data: Data, vocab_size: int, folder: Path) -> None:
    """Streams a source's conversations into `folder`."""

    def encode(batch: _Batch) -> tuple[list[str], list[list[Chat]]]:
        places, conversations = batch
        return places, encoder.encode(conversations)

    with ExitStack() as stack:
        advance = stack.enter_context(progress(f"Tokenising {source.name}", source.size))
        writer = _Writer(folder, data, vocab_size, stack)
        batches = _batches(source.documents(advance), encoder, writer)
        for places, conversations in on_threads(encode, batches):
            for where, chats in zip(places, conversations, strict=True):
                writer.add(chats, where)
    writer.finish(source.name)


def _batches(documents: Iterable[rows.Document], encoder: Encodes, writer: "_Writer") -> Iterator[_Batch]:
    places: list[str] = []
    conversations: list[Sequence[Any]] = []
    characters = 0
    for document in documents:
        if document.record is None:
            raise InputError(
                f"{document.where} is plain text, which holds no conversations. For rows, give the file an ending "
                "such as .jsonl, or set data.format. To train on text as it stands, use +recipe=llama or +recipe=hf."
            )
        try:
            sequences = encoder.render(document.record)
        except (Refused, Runaway) as problem:
            raise InputError(f"{document.where}: {problem}") from None
        if sequences is None:
            writer.note("marked", document.where)
            continue
        for sequence in sequences:
            rows.require_whole_characters(sequence.text, document.where)
            characters += len(sequence.text)
        places.append(document.where)
        conversations.append(sequences)
        if characters >= BATCH_CHARACTERS:
            yield places, conversations
            places = []
            conversations = []
            characters = 0
    yield places, conversations


class _Writer:
    def __init__(self, folder: Path, data: Data, vocab_size: int, stack: ExitStack) -> None:
        self._folder = folder
        self._data = data
        self._dtype = store.id_type(vocab_size)
        self._files = [stack.enter_context((folder / name).open("wb")) for name in (store.TOKENS, USES, store.ROWS)]
        self._hash = hashlib.sha256()
        self._counts = np.zeros(vocab_size, np.int64)
        self._sums = dict.fromkeys(("documents", "sequences", "tokens", "trained", "squares"), 0)
        self._stops: list[int] = []
        self._noted: dict[str, tuple[int, str]] = {}
        """By what became of them, a number of conversations and the place of the first."""

    def note(self, fate: str, where: str) -> None:
        count, first = self._noted.get(fate, (0, where))
        self._noted[fate] = count + 1, first

    def add(self, chats: list[Chat], where: str) -> None:
        if any(len(chat.ids) > self._data.seq_len for chat in chats):
            chats = self._within_limit(chats, where)
        else:
            chats = [chat for chat in chats if chat.trained.any()]
            if not chats:
                raise InputError(
                    f"{where}: there is nothing to learn, since the template writes no reply. Mend the row."
                )
        if len(chats) > 1:
            self.note("split", where)
        if chats:
            self._write(chats)

    def _within_limit(self, chats: list[Chat], where: str) -> list[Chat]:
        limit = self._data.seq_len
        if self._data.overlong == "error":
            length = max(len(chat.ids) for chat in chats)
            at_least = "at least " if length > limit + MARGIN else ""  # The rest may not have been tokenised.
            raise InputError(
                f"{where}: the conversation has {at_least}{length:,} tokens, and data.seq_len={limit}. Raise that, "
                "or set data.overlong to truncate or drop."
            )
        if self._data.overlong == "drop":
            self.note("dropped", where)
            return []
        kept = [chat.first(limit) for chat in chats if chat.trained[:limit].any()]
        self.note("cut" if kept else "emptied", where)
        return kept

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
