"""Streams a source through a tokenizer, on all cores, into the files of a `Store`."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from gacc.launcher.cluster.machine import usable_cores
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import first_line
from gacc.recipes.data.edition import Edition
from gacc.recipes.data.formats.rows import Document, Label
from gacc.recipes.data.sources.progress import progress
from gacc.recipes.data.sources.source import Source
from gacc.recipes.data.tokenised import store
from gacc.recipes.data.tokenizers.passages import passages
from gacc.recipes.data.tokenizers.tokenizer import Ids, Tokenizer

Style = Literal["masked", "causal", "labelled"]
T = TypeVar("T")
U = TypeVar("U")

BATCH_CHARACTERS = 1 << 18
BATCH_PASSAGES = 2048
MAX_THREADS = 16
SECOND_TEXT = -1
"""What the store's table has for a pair's second text, in place of a label's number."""


@dataclass(frozen=True)
class Rules:
    """How documents become one stream of ids."""

    opening: tuple[int, ...] = ()
    """The ids that start each document."""
    separator: tuple[int, ...] = ()
    """The ids that stand between two documents."""
    closes_last: bool = False
    """Whether the separator follows the last document too."""
    merges: bool = False
    """Whether a document whose text already starts or ends with those ids goes without a second copy."""
    literal: bool = False
    """Whether a special token typed in the text is only text."""
    by_line: bool = False
    """Whether each document ends with a line feed, for lack of a separator."""


def rules_for(tokenizer: Tokenizer, style: Style, is_made_here: bool, edition: Edition) -> Rules:
    """How documents become ids with this tokenizer.

    `is_made_here` says that gacc made it, so that no text was written with its special tokens in mind.
    """
    if style != "causal":
        is_only_text = tokenizer.splits_special or tokenizer.is_bytes or (style == "masked" and is_made_here)
        between = (tokenizer.sep_id,) if style == "masked" and tokenizer.sep_id is not None else ()
        return Rules(separator=between, literal=is_only_text or edition.is_first)
    if edition.is_first:
        return Rules(
            separator=() if tokenizer.eos_id is None else (tokenizer.eos_id,), by_line=tokenizer.eos_id is None
        )
    opening, closing = map(tuple, tokenizer.document_frame)
    return Rules(opening, closing, bool(tokenizer.frame[1]), True, tokenizer.splits_special, by_line=not closing)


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
        documents = (each for document in source.documents(advance) for each in document.texts())
        batches = _batches(documents, tokenizer.adds_space, rules.by_line, keeps_blank=labels is not None)
        for batch, encoded in _encoded(batches, tokenizer, rules.literal):
            writer.add(batch, encoded)
        if not writer.documents:
            raise InputError(f"{source.name} is empty. Give a file with text in it.")
        writer.close_last()
    writer.finish()


def _batches(documents: Iterable[Document], adds_space: bool, by_line: bool, keeps_blank: bool) -> Iterator[_Batch]:
    """Cuts documents into passages, and groups those into batches for the tokenizer.

    With `by_line`, no token can separate documents, so each ends with a line feed.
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
            batch.characters += len(last := text)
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
        self._folder, self._rules, self._labels = folder, rules, labels
        self._dtype = np.min_scalar_type(max(tokenizer.size - 1, 1))
        self._opening, self._separator = (np.array(ids, self._dtype) for ids in (rules.opening, rules.separator))
        ends = rules.opening, rules.separator
        self._opening_text, self._separator_text = (
            "".join(map(str, map(tokenizer.backend.id_to_token, ids))) for ids in ends
        )
        self._merges = rules.merges and not rules.literal and not tokenizer.is_bytes
        self._tokens, self._rows = (stack.enter_context((folder / n).open("wb")) for n in (store.TOKENS, store.ROWS))
        self._starts = stack.enter_context((folder / store.STARTS).open("wb"))
        self._hashes = hashlib.sha256(), hashlib.sha256()
        self._counts = np.zeros(tokenizer.size, np.int64)
        self._length = self.documents = 0
        self._is_open = False

    def add(self, batch: _Batch, encoded: list[Ids]) -> None:
        pieces: list[Ids] = []
        rows, starts = [], []
        for place, (text, ids) in enumerate(zip(batch.texts, encoded, strict=True)):
            if (document := batch.openings.get(place)) is not None:
                before = [self._separator] if self._is_open and len(self._separator) else []
                starts.append(self._length + sum(map(len, before)))
                if len(self._opening) and not (self._merges and text.startswith(self._opening_text)):
                    before.append(self._opening)
                pieces += before
                self._length += sum(map(len, before))
                if self._labels is not None:
                    number = SECOND_TEXT if document.label is None else self._labels.add(document.label, document.where)
                    rows.append((self._length, number))
                self.documents += 1
            if not text.isspace():
                self._is_open = not (self._merges and text.rstrip().endswith(self._separator_text))
            pieces.append(ids)
            self._length += len(ids)
        self._write(pieces, rows)
        if self._labels is None:
            self._starts.write(np.array(starts, np.int64).tobytes())

    def close_last(self) -> None:
        if self._rules.closes_last and self._is_open:
            self._write([self._separator], [])

    def _write(self, pieces: list[Ids], rows: list[tuple[int, int]]) -> None:
        tokens = np.concatenate(pieces, dtype=self._dtype, casting="unsafe")
        self._counts += np.bincount(tokens, minlength=len(self._counts))
        contents = tokens.tobytes(), np.array(rows, np.int64).tobytes()
        for file, hashed, content in zip((self._tokens, self._rows), self._hashes, contents, strict=True):
            file.write(content)
            hashed.update(content)

    def finish(self) -> None:
        np.save(self._folder / store.COUNTS, self._counts)
        about_labels, covered = self._labels.finish(self._folder) if self._labels else ({}, [])
        content = [*(hashed.hexdigest() for hashed in self._hashes), *covered]
        facts = {"dtype": self._dtype.name, "documents": self.documents, "labels": {}, "classes": []} | about_labels
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        (self._folder / store.FACTS).write_text(json.dumps(facts | {"digest": digest}))
