"""Plain text as sequences of one length, for a masked or a causal language model."""

from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.holdout import copies, selection
from gacc.recipes.data.holdout.ranges import ChainedRanges, hold_out
from gacc.recipes.data.holdout.spliced import Splice, Spliced, gaps
from gacc.recipes.data.single import SingleCorpus
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.text.samples import Windows
from gacc.recipes.data.tokenised.store import STARTS, Store
from gacc.recipes.data.tokenised.tokenising import tokenise


class TextCorpus(SingleCorpus):
    """A masked sample has `seq_len` ids, from [CLS] to [SEP]. A causal one has one more, for inputs and targets."""

    def _cache_name(self, source: Source) -> str:
        return f"tokens/{cache.digest(source.digest, self.tokenizer.digest, astuple(self.rules), STARTS)}"

    def _tokenise(self, source: Source, folder: Path) -> None:
        tokenise(source, self.tokenizer, self.rules, folder)

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.starts(), self.rules.separator

    def _select(self, documents: copies.Documents) -> selection.HeldOut:
        return selection.select_text(documents, self._step, self._lead, self._holdout)

    @property
    def _step(self) -> int:
        """The number of the text's tokens that a sequence predicts."""
        return self.data.seq_len if self.style == "causal" else self.data.seq_len - 2

    @property
    def _lead(self) -> int:
        """The number of tokens before those, which it only reads."""
        return 1 if self.style == "causal" else 0

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after a sample's text."""
        if self.style != "masked":
            return [], []
        tokenizer = self.tokenizer
        assert tokenizer.cls_id is not None and tokenizer.sep_id is not None
        return [tokenizer.cls_id], [tokenizer.sep_id]

    def framing_ids(self) -> list[int]:
        if self.style != "masked":
            return []
        before, after = self._frame()
        return [*before, *after, self.tokenizer.mask_id or 0]

    def samples(self, split: Split) -> Windows:
        store = self._tokens(split)
        length = len(store.tokens)
        self._require_one_sequence(split, length)
        stride = self._step
        if split == "train":
            stride = self.data.stride or self._step
            if self.data.mask_documents and isinstance(store, TokenFiles):
                self.preprocessor.require_document_marks(store)
        is_whole_eval_path = split == "eval" and self.data.eval_path
        if is_whole_eval_path or self._cut is None:
            return self._windows(store, self._starts(split, length, stride))
        if split == "eval":
            return self._windows(Spliced(store, Splice(self.held_out.spans)), ChainedRanges([self.held_out.starts]))
        splice, starts = selection.training_text(self._cut, length, self._step, self._lead, stride)
        self._require_some_left(starts)
        return self._windows(Spliced(store, splice), starts)

    def _require_one_sequence(self, split: Split, length: int) -> None:
        needed = self._step + self._lead
        if length >= needed:
            return
        fix = "Use a longer text"
        if length > self._lead:
            fix += f", or set data.seq_len={self.data.seq_len - (needed - length)} or less"
        raise InputError(
            f"{self._section.source(split).name} is too short: it has {length:,} tokens, and one sequence of "
            f"data.seq_len={self.data.seq_len} needs {needed:,}. {fix}."
        )

    def _starts(self, split: Split, length: int, stride: int) -> ChainedRanges:
        """Where the sequences start, in a text of `length` tokens from which no copies are cut."""
        step = self._step
        rows = (length - self._lead) // step
        spans = [range(rows)]
        if not self.data.eval_path:
            spans = hold_out(rows, count=self._holdout.count(rows, "sequences"))[split]
        # A sequence stays inside its span of rows, so that none predicts a held-out token.
        return ChainedRanges([range(span.start * step, (span.stop - 1) * step + 1, stride) for span in spans])

    def _windows(self, store: Store | TokenFiles | Spliced, starts: ChainedRanges) -> Windows:
        before, after = self._frame()
        return Windows(store, starts, self._step + self._lead, before, after)

    def describe(self) -> dict[str, str]:
        lines = self._describe_text()
        loss = self.frequency_loss()
        if loss is not None:
            lines["baseline"] = f"guessing by token frequency gives eval_loss {loss:.4f}"
        return lines

    def frequency_loss(self) -> float | None:
        """The eval loss of guessing by frequency in training, with add-one smoothing. None with no eval data."""
        if self.preprocessor.inputs.token_files():  # Their ids are not all counted.
            return None
        asked = self._eval_counts()
        if not asked.any():
            return None
        smoothed = self._training_counts(asked) + 1
        return float(-(asked * np.log(smoothed / smoothed.sum())).sum() / asked.sum())

    def _eval_counts(self) -> NDArray[np.int64]:
        """How often each id is the answer in evaluation."""
        windows = self.samples("eval")
        counts = np.zeros_like(self._store("train").counts)
        if self._cut is None:
            spans = [(starts[0] + self._lead, starts[-1] + windows.width) for starts in windows.starts.ranges]
            for ids in self._store("eval").blocks(spans):
                np.add.at(counts, ids, 1)
        else:
            for start in windows.starts:
                np.add.at(counts, windows.store.tokens[start + self._lead : start + windows.width], 1)
        return counts

    def _training_counts(self, eval_counts: NDArray[np.int64]) -> NDArray[np.int64]:
        """How often each id is the answer in training."""
        store = self._store("train")
        if self._cut is None:
            return store.counts if self.data.eval_path else store.counts - eval_counts
        length = len(store.tokens)
        kept = gaps(np.concatenate([self._cut.removed, self._cut.holes]), length)
        counts = store.counts.copy()
        for ids in store.blocks(gaps(kept, length).tolist()):
            np.subtract.at(counts, ids, 1)
        return counts
