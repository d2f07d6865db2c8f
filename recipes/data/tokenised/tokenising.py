"""Streams a source through a tokenizer, on all cores, into the files of a `Store`."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from gacc.launcher.cluster.machine import usable_cores
from gacc.launcher.errors import InputError
from gacc.launcher.io.progress import progress
from gacc.launcher.io.text import first_line
from gacc.recipes.data.formats.rows import Document, Label
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.tokenised import store
from gacc.recipes.data.tokenised.rules import Rules
from gacc.recipes.data.tokenizers.passages import passages
from gacc.recipes.data.tokenizers.tokenizer import Ids, Tokenizer

T = TypeVar("T")
U = TypeVar("U")

BATCH_CHARACTERS = 1 << 18
BATCH_PASSAGES = 2048
MAX_THREADS = 16
SECOND_TEXT = -1
"""What the store's table has for a pair's second text, in place of a label's number."""


class LabelWriter(Protocol):
    """Turns each row's label into a number for the store's table."""

    def add(self, label: Label, where: str) -> int: ...

    def finish(self, folder: Path) -> tuple[dict[str, Any], list[str]]:
        """The store's facts about its labels, and what its digest must cover beyond the table."""


@dataclass
class _Batch:
    texts: list[str] = field(default_factory=list)
    openings: dict[int, Document] = field(default_factory=dict)
    """The documents that begin in this batch, by the place of their first text."""
    characters: int = 0


def tokenise(
    source: Source, tokenizer: Tokenizer, rules: Rules, folder: Path, labels: LabelWriter | None = None
) -> None:
    with ExitStack() as stack:
        advance = stack.enter_context(progress(f"Tokenising {source.name}", source.size))
        writer = _Writer(folder, tokenizer, rules, labels, stack)
        documents = chain.from_iterable(document.texts() for document in source.documents(advance))
        batches = _batches(documents, tokenizer.adds_space, rules.by_line, keeps_blank=labels is not None)
        for batch, encoded in _encoded(batches, tokenizer, rules.literal):
            writer.add(batch, encoded)
        if not writer.documents:
            raise InputError(f"{source.name} is empty. Give a file with text in it.")
        writer.close_last()
    writer.finish()


def _batches(documents: Iterable[Document], adds_space: bool, by_line: bool, keeps_blank: bool) -> Iterator[_Batch]:
    """Cuts documents into passages, and groups those into batches for the tokenizer.

    With `by_line`, no token can separate documents, so each ends with a line feed. With `adds_space`, the tokenizer
    puts a space before each passage, so a document's later passages go without their own.
    """
    batch = _Batch()
    for document in documents:
        last = None
        for text in passages(document.parts):
            if last is None and text.isspace():
                continue
            if batch.characters >= BATCH_CHARACTERS or len(batch.texts) >= BATCH_PASSAGES:
                yield batch
                batch = _Batch()
            if last is None:
                batch.openings[len(batch.texts)] = document
            batch.texts.append(text.removeprefix(" ") if adds_space and last else text)
            batch.characters += len(text)
            last = text
        if last is None and keeps_blank:
            batch.openings[len(batch.texts)] = document
            batch.texts.append("".join(document.parts))
        if last and by_line and not last.endswith("\n"):
            batch.texts[-1] += "\n"
    if batch.texts:
        yield batch


def _encoded(batches: Iterable[_Batch], tokenizer: Tokenizer, literal: bool) -> Iterator[tuple[_Batch, list[Ids]]]:
    def encode(batch: _Batch) -> tuple[_Batch, list[Ids]]:
        try:
            return batch, tokenizer.encode(batch.texts, literal)
        except Exception as error:  # The library raises no narrower class.
            raise InputError(f"data.tokenizer cannot encode this text: {first_line(error)}. Use another.") from None

    if tokenizer.is_bytes:  # Encoding is only a copy, which threads would slow.
        return map(encode, batches)
    tokenizer.encode([], literal)  # Sets the mode while no thread uses it.
    return on_threads(encode, batches)


def on_threads(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """Maps on threads and yields in order, with a bounded number under way.

    The `tokenizers` library releases the interpreter's lock.
    """
    threads = min(usable_cores(), MAX_THREADS)
    under_way: deque[Future[U]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            under_way.append(pool.submit(function, item))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)


class _Writer:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, rules: Rules, labels: LabelWriter | None, stack: ExitStack
    ) -> None:
        self._folder = folder
        self._rules = rules
        self._labels = labels
        self._dtype = store.id_type(tokenizer.size)
        self._opening = np.array(rules.opening, self._dtype)
        self._separator = np.array(rules.separator, self._dtype)
        self._opening_text = _spelling(tokenizer, rules.opening)
        self._separator_text = _spelling(tokenizer, rules.separator)
        self._merges = rules.merges and not rules.literal and not tokenizer.is_bytes
        self._tokens_file = stack.enter_context((folder / store.TOKENS).open("wb"))
        self._rows_file = stack.enter_context((folder / store.ROWS).open("wb"))
        self._starts_file = stack.enter_context((folder / store.STARTS).open("wb"))
        self._tokens_hash = hashlib.sha256()
        self._rows_hash = hashlib.sha256()
        self._counts = np.zeros(tokenizer.size, np.int64)
        self._length = 0
        self._needs_separator = False
        self.documents = 0

    def add(self, batch: _Batch, encoded: list[Ids]) -> None:
        pieces: list[Ids] = []
        rows = []
        starts = []
        for place, (text, ids) in enumerate(zip(batch.texts, encoded, strict=True)):
            document = batch.openings.get(place)
            if document is not None:
                if self._needs_separator and len(self._separator):
                    pieces.append(self._separator)
                    self._length += len(self._separator)
                starts.append(self._length)
                if len(self._opening) and not self._has_opening(text):
                    pieces.append(self._opening)
                    self._length += len(self._opening)
                if self._labels is not None:
                    rows.append((self._length, _label_number(document, self._labels)))
                self.documents += 1
            if not text.isspace():
                self._needs_separator = not self._has_separator(text)
            pieces.append(ids)
            self._length += len(ids)
        self._write(pieces, rows)
        if self._labels is None:
            self._starts_file.write(np.array(starts, np.int64).tobytes())

    def _has_opening(self, text: str) -> bool:
        return self._merges and text.startswith(self._opening_text)

    def _has_separator(self, text: str) -> bool:
        return self._merges and text.rstrip().endswith(self._separator_text)

    def close_last(self) -> None:
        if self._rules.closes_last and self._needs_separator:
            self._write([self._separator], [])

    def _write(self, pieces: list[Ids], rows: list[tuple[int, int]]) -> None:
        tokens = np.concatenate(pieces, dtype=self._dtype, casting="unsafe")
        self._counts += np.bincount(tokens, minlength=len(self._counts))
        self._tokens_file.write(tokens.data)
        self._tokens_hash.update(tokens.data)
        table = np.array(rows, np.int64).tobytes()
        self._rows_file.write(table)
        self._rows_hash.update(table)

    def finish(self) -> None:
        np.save(self._folder / store.COUNTS, self._counts)
        facts = {"dtype": self._dtype.name, "documents": self.documents, "labels": {}, "classes": []}
        digested = [self._tokens_hash.hexdigest(), self._rows_hash.hexdigest()]
        if self._labels is not None:
            label_facts, label_digests = self._labels.finish(self._folder)
            facts |= label_facts
            digested += label_digests
        facts["digest"] = hashlib.sha256(json.dumps(digested).encode()).hexdigest()
        (self._folder / store.FACTS).write_text(json.dumps(facts))


def _label_number(document: Document, labels: LabelWriter) -> int:
    return SECOND_TEXT if document.label is None else labels.add(document.label, document.where)


def _spelling(tokenizer: Tokenizer, ids: tuple[int, ...]) -> str:
    return "".join(str(tokenizer.backend.id_to_token(id)) for id in ids)
