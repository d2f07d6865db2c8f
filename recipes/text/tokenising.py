"""Streams a source through a tokenizer, on all cores, into the files of a `Store`."""

import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from gacc.launcher.cluster.machine import usable_cores
from gacc.launcher.errors import InputError
from gacc.recipes.hub import first_line
from gacc.recipes.text import store
from gacc.recipes.text.formats.rows import Document
from gacc.recipes.text.passages import passages
from gacc.recipes.text.progress import progress
from gacc.recipes.text.sources import Source
from gacc.recipes.text.tokenizer import Ids, Tokenizer

Style = Literal["masked", "causal", "labelled"]

BATCH_CHARACTERS = 1 << 18
BATCH_PASSAGES = 2048
MOST_THREADS = 16
MOST_LABELS = 100_000


@dataclass
class _Batch:
    texts: list[str] = field(default_factory=list)
    openings: dict[int, Document] = field(default_factory=dict)
    """The documents that begin in this batch, by the place of their first text."""
    characters: int = 0


def tokenise(source: Source, tokenizer: Tokenizer, style: Style, folder: Path) -> None:
    separator = {"causal": tokenizer.eos_id, "masked": tokenizer.sep_id, "labelled": None}[style]
    with ExitStack() as stack:
        advance = stack.enter_context(progress(f"Tokenising {source.name}", source.size))
        writer = _Writer(folder, tokenizer.size, separator, stack)
        by_line = separator is None and style != "labelled"
        batches = _batches(source.documents(advance), tokenizer.adds_space, by_line)
        for batch, encoded in _encoded(batches, tokenizer, literal=style != "causal"):
            writer.add(batch, encoded)
        if not writer.documents:
            raise InputError(f"{source.name} is empty. Give a file with text in it.")
    writer.finish()


def _batches(documents: Iterable[Document], adds_space: bool, by_line: bool) -> Iterator[_Batch]:
    """With `by_line`, no token can separate documents, so each ends with a line feed."""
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
        if last is None and document.label is not None:
            raise InputError(f"{document.where}: the row has a label and no text. Mend or remove it.")
        if last and by_line and not last.endswith("\n"):
            batch.texts[-1] += "\n"
    if batch.texts:
        yield batch


def _encoded(batches: Iterable[_Batch], tokenizer: Tokenizer, literal: bool) -> Iterator[tuple[_Batch, list[Ids]]]:
    """In order, with a bounded number under way. The library releases the interpreter's lock."""

    def encode(batch: _Batch) -> tuple[_Batch, list[Ids]]:
        try:
            return batch, tokenizer.encode(batch.texts, literal)
        except Exception as error:  # The library raises no narrower class.
            raise InputError(f"data.tokenizer cannot encode this text: {first_line(error)}. Use another.") from None

    if tokenizer.is_bytes:  # A copy, which threads would only slow.
        yield from map(encode, batches)
        return
    tokenizer.encode([], literal)  # Sets the mode while no thread uses it.
    threads = min(usable_cores(), MOST_THREADS)
    under_way: deque[Future[tuple[_Batch, list[Ids]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in batches:
            under_way.append(pool.submit(encode, batch))
            if len(under_way) > threads:
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)


class _Writer:
    def __init__(self, folder: Path, vocab_size: int, separator: int | None, stack: ExitStack) -> None:
        self._folder = folder
        self._dtype = np.min_scalar_type(max(vocab_size - 1, 1))
        self._separator = None if separator is None else np.array([separator], self._dtype)
        self._tokens, self._rows = (stack.enter_context((folder / n).open("wb")) for n in (store.TOKENS, store.ROWS))
        self._hashes = hashlib.sha256(), hashlib.sha256()
        self._counts = np.zeros(vocab_size, np.int64)
        self._labels: dict[str, store.Label] = {}
        self._length = self.documents = 0

    def add(self, batch: _Batch, encoded: list[Ids]) -> None:
        pieces, rows = [], []
        for place, ids in enumerate(encoded):
            if (document := batch.openings.get(place)) is not None:
                if self.documents and self._separator is not None:
                    pieces.append(self._separator)
                    self._length += 1
                if document.label is not None:
                    rows.append((self._length, self._number(document.label, document.where)))
                self.documents += 1
            pieces.append(ids)
            self._length += len(ids)
        tokens = np.concatenate(pieces, dtype=self._dtype, casting="unsafe")
        self._counts += np.bincount(tokens, minlength=len(self._counts))
        contents = tokens.tobytes(), np.array(rows, np.int64).tobytes()
        for file, hashed, content in zip((self._tokens, self._rows), self._hashes, contents, strict=True):
            file.write(content)
            hashed.update(content)

    def _number(self, name: str, where: str) -> int:
        if name not in self._labels and len(self._labels) == MOST_LABELS:
            raise InputError(f"{where}: more than {MOST_LABELS:,} different labels. Check data.label_field.")
        label = self._labels.setdefault(name, {"number": len(self._labels), "rows": 0, "first": where})
        label["rows"] += 1
        return label["number"]

    def finish(self) -> None:
        np.save(self._folder / store.COUNTS, self._counts)
        content = [*(hashed.hexdigest() for hashed in self._hashes), *self._labels]
        facts = {"dtype": self._dtype.name, "documents": self.documents, "labels": self._labels}
        digest = hashlib.sha256(json.dumps(content).encode()).hexdigest()
        (self._folder / store.FACTS).write_text(json.dumps(facts | {"digest": digest}))
