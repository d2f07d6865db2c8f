"""The corpus of one `path` and its `eval_path`: what text, conversations and labelled rows have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.holdout import copies, selection
from gacc.recipes.data.holdout.ranges import ChainedRanges, Size, hold_out
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.sources.section import Section
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.store import Store


class Totals(NamedTuple):
    """Sums over the training source, where samples differ in length."""

    samples: int
    tokens: int
    trained_tokens: int
    squared_lengths: int


class SingleCorpus(Corpus):
    """Tokenises its sources into the cache, and decides what is held out. A subclass makes the samples."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        section: Section | None = None,
        held_out_in_mix: Callable[[], selection.SpansByKey] | None = None,
    ) -> None:
        """A source of a mix is given its `section`, and a function for what all the mix's sources hold out."""
        self._section = preprocessor.inputs.main if section is None else section
        super().__init__(preprocessor, self._section.data)
        self._held_out_in_mix = held_out_in_mix
        self._stores: dict[Split, Store] = {}

    @abstractmethod
    def _cache_name(self, source: Source) -> str:
        """The name of a source's tokens in the cache. It must cover all that `_tokenise` depends on."""

    @abstractmethod
    def _tokenise(self, source: Source, folder: Path) -> None:
        """Writes the files of a `Store`."""

    @abstractmethod
    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        """Where each of a store's documents or rows starts, and the ids between two."""

    @abstractmethod
    def _select(self, documents: copies.Documents) -> selection.HeldOut:
        """What to hold out of these documents or rows."""

    def _store(self, split: Split) -> Store:
        split = self._section.stored_in(split)
        if split not in self._stores:
            source = self._section.source(split)
            root = cache.folder(self.data.cache_dir)
            folder = cache.entry(root, self._cache_name(source), lambda folder: self._tokenise(source, folder))
            self._stores[split] = Store(folder)
        return self._stores[split]

    def _tokens(self, split: Split) -> Store | TokenFiles:
        """Token files need no cache."""
        source = self._section.source(split)
        return source if isinstance(source, TokenFiles) else self._store(split)

    @property
    def name(self) -> str:
        """What messages call the training source."""
        return self._section.source("train").name

    def check(self) -> None:
        self.check_together([self])

    @classmethod
    def check_together(cls, corpora: Sequence["SingleCorpus"]) -> None:
        """Refuses sources whose samples, taken together, cannot be trained on."""

    def is_read(self) -> bool:
        return "train" in self._stores

    def totals(self) -> Totals | None:
        """None if all samples have one length."""
        return None

    def id_counts(self, split: Split) -> list[NDArray[np.int64]]:
        return [self._tokens(split).counts] if split in self._section.own_splits() else []

    def fingerprint(self) -> str:
        data = self.data
        parts = [self._tokens("train").digest, data.seq_len, data.stride, data.eval_path is None, *self._asked()]
        if self._cut is not None:
            parts.append(self._cut.digest)
        return cache.digest(*parts)[:16]

    def eval_fingerprint(self) -> str:
        data = self.data
        return cache.digest(self._tokens("eval").digest, data.seq_len, data.eval_path is None, *self._asked())[:16]

    def _asked(self) -> list[float]:
        """`data.holdout`, for a fingerprint. Without it, fingerprints are those that earlier runs have recorded."""
        holdout = self.data.holdout
        return [] if holdout is None or self.data.eval_path else [float(holdout)]

    @property
    def _holdout(self) -> Size:
        return Size(self.data.holdout, self.name)

    @cached_property
    def held_out(self) -> selection.HeldOut:
        """What this corpus holds out of its training source, if copies are looked for."""
        documents = None if self.data.eval_path else self._find_documents()
        return selection.NOTHING if documents is None else self._select(documents)

    @cached_property
    def _cut(self) -> selection.Cut | None:
        """What is kept out of training. None if no copies are found, so that `hold_out` alone divides the source."""
        documents = self._find_documents()
        if documents is None:
            return None
        if self._held_out_in_mix is not None:
            return selection.cut(documents, self.held_out, self._held_out_in_mix(), self.data.seq_len)
        if not len(documents.repeats):
            return None
        return selection.cut(documents, self.held_out, self.held_out.by_key, self.data.seq_len)

    def _find_documents(self) -> copies.Documents | None:
        """The training source's documents or rows, if copies among them are to be found."""
        is_anything_held_out = not self.data.eval_path or self._held_out_in_mix is not None
        if not (is_anything_held_out and self.preprocessor.edition.keeps_held_out_apart):
            return None
        tokens = self._tokens("train")
        if isinstance(tokens, TokenFiles):
            return copies.of_token_files(tokens, self.rules)
        return self._documents(tokens)

    def _documents(self, found: Store) -> copies.Documents:
        starts, separator = self._boundaries(found)
        return copies.of_store(found, starts, separator, cache.folder(self.data.cache_dir))

    def _rows(self, split: Split, count: int) -> ChainedRanges:
        """A split's part of a store's `count` rows, where a row is a sample."""
        if self.data.eval_path and (split == "eval" or self._cut is None):
            return ChainedRanges([range(count)])
        if self._cut is None:
            return ChainedRanges(hold_out(count, jitter=True, count=self._holdout.count(count))[split])
        if split == "eval":
            return ChainedRanges(selection.as_ranges(self.held_out.spans))
        rows = ChainedRanges(selection.training_rows(self._cut, count))
        self._require_some_left(rows)
        return rows

    def _require_some_left(self, training: ChainedRanges) -> None:
        if not training:
            section = "data" if self._section.name is None else "each source of data.mix"
            raise InputError(
                f"{self.name} has nothing left to train on, once the copies of what is held "
                f"out are left out. Give it more, or give {section} an eval_path."
            )

    def describe_in_mix(self) -> str:
        """How much there is, as the summary's one line on a source of a mix."""
        return f"{len(self._tokens('train').tokens):,} tokens in {self._describe_samples()}"

    def describe_eval_path(self) -> dict[str, str]:
        """The summary's lines on what became of the rows of `eval_path`."""
        return {}

    def describe_example(self) -> dict[str, str]:
        """The summary's line that shows a sample."""
        return {}

    def _describe_text(self) -> dict[str, str]:
        """The summary's lines on the text, its tokens and the tokenizer."""
        return {
            "text": self.data.path or "demo text (Python's documentation); set data.path to use your own",
            **self.preprocessor.inputs.describe(),
            "tokens": f"{len(self._tokens('train').tokens):,} in {self._describe_samples()}",
            **self.preprocessor.describe(),
        }

    def _sample_name(self) -> str:
        return f"sequences of {self.data.seq_len}"

    def _describe_samples(self) -> str:
        count = len(self.samples("train"))
        return f"{count:,} {self._sample_name()}, and {self._describe_held_out()}{self.preprocessor.edition.note()}"

    def _describe_held_out(self) -> str:
        count = len(self.samples("eval"))
        if self.data.eval_path:
            return f"{count:,} from {self.data.eval_path}"
        if self._cut is None or self.data.holdout == 0:
            return f"{count:,} held out"
        if not count:
            return "0 held out, since too few of its rows differ (data.eval_path gives some to evaluate on)"
        return f"{count:,} held out, with no copy in training"
