"""Conversations as samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gacc.launcher.data.parts import flattened
from gacc.recipes.data import cache
from gacc.recipes.data.chat import store, summary
from gacc.recipes.data.chat.preprocessor import ChatPreprocessor
from gacc.recipes.data.chat.store import Chats
from gacc.recipes.data.holdout import copies, selection
from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.single import SingleCorpus, Totals
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.tokenised.store import Store


class ChatCorpus(SingleCorpus):
    preprocessor: ChatPreprocessor
    noun = "conversations"
    """What the summary calls the samples."""

    def _cache_name(self, source: Source) -> str:
        return f"chats/{cache.digest(source.digest, source.name, *self.preprocessor.cache_key())}"

    def _tokenise(self, source: Source, folder: Path) -> None:
        store.prepare(source, self.preprocessor.encoder, store.Writer(folder, self.data, self.tokenizer.size))

    def _boundaries(self, store: Store) -> tuple[copies.Places, Sequence[int]]:
        return store.rows[:, 0], ()

    def _select(self, documents: copies.Documents) -> selection.HeldOut:
        return selection.select_rows(documents, self._holdout)

    def samples(self, split: Split) -> Sequence[Any]:
        return self._chats(split)

    def _chats(self, split: Split) -> Chats:
        found = self._store(split)
        return Chats(found, self._rows(split, found.documents))

    def totals(self) -> Totals:
        facts = self._store("train").facts
        return Totals(facts["documents"], facts["tokens"], facts["trained"], facts["squares"])

    def workload(self) -> tuple[int, float] | None:
        if not self.is_read():
            return None
        totals = self.totals()
        return totals.squared_lengths // totals.tokens, totals.trained_tokens / totals.tokens

    def describe(self) -> dict[str, str]:
        count = len(self.samples("train"))
        held_out = self._describe_held_out() + self.preprocessor.edition.note()
        return {
            self.noun: f"{count:,} from {self.data.path}, and {held_out}",
            **self.preprocessor.inputs.describe(),
            **summary.noted(self._store("train").facts),
            "tokens": f"{self.totals().tokens:,}, {self._trained_share()} (data.train_on={self.data.train_on})",
            "overlong": self._overlong("train"),
            **self.describe_eval_path(),
            **self.preprocessor.describe(),
            **self.describe_example(),
        }

    def describe_in_mix(self) -> str:
        parts = [
            f"{len(self.samples('train')):,} {self.noun}, and {self._describe_held_out()}",
            f"{self.totals().tokens:,} tokens, {self._trained_share()}",
            self._overlong("train"),
            *summary.noted(self._store("train").facts).values(),
        ]
        return "; ".join(parts)

    def describe_eval_path(self) -> dict[str, str]:
        if not self.data.eval_path:
            return {}
        lines = {"overlong": self._overlong("eval"), **summary.noted(self._store("eval").facts)}
        return {f"eval {title}": line for title, line in lines.items()}

    def describe_example(self) -> dict[str, str]:
        first = Chats(self._store("train"), ChainedRanges([range(1)]))[0]
        example = summary.example(flattened([first]), self.preprocessor.decode)
        return {"example": f"the first conversation, with its trained tokens in [[ ]]:\n{example}"}

    def _trained_share(self) -> str:
        totals = self.totals()
        return f"of which {totals.trained_tokens / totals.tokens:.1%} are trained"

    def _overlong(self, split: Split) -> str:
        return summary.overlong(self._store(split).facts, self.data.seq_len)
