"""Pairs of replies, and labelled replies, as samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from gacc.launcher.errors import InputError
from gacc.recipes.data import cache
from gacc.recipes.data.chat import store, summary
from gacc.recipes.data.chat.corpus import ChatCorpus
from gacc.recipes.data.chat.store import Chats, Writer
from gacc.recipes.data.holdout import copies
from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.preferences.store import Pairs, PairWriter, Verdicts, VerdictWriter, marks_of
from gacc.recipes.data.single import SingleCorpus, Totals
from gacc.recipes.data.sources.source import Source, Split
from gacc.recipes.data.tokenised.store import Store


class _PreferenceCorpus(ChatCorpus):
    """Rows with the same prompt count as copies, so a prompt that is held out is never trained on."""

    writer: ClassVar[type[Writer]]

    def _cache_name(self, source: Source) -> str:
        return f"chats/{cache.digest(self.noun, source.digest, source.name, *self.preprocessor.cache_key())}"

    def _tokenise(self, source: Source, folder: Path) -> None:
        store.prepare(source, self.preprocessor.encoder, self.writer(folder, self.data, self.tokenizer.size))

    def _documents(self, found: Store) -> copies.Documents:
        return copies.of_keys(found.rows[:, 0], len(found.tokens), marks_of(found)[:, 0])

    def _first_row(self) -> Chats:
        return Chats(self._store("train"), ChainedRanges([range(1)]))


class PairCorpus(_PreferenceCorpus):
    noun = "pairs"
    writer = PairWriter

    def samples(self, split: Split) -> Pairs:
        return Pairs(self._chats(split))

    def totals(self) -> Totals:
        """A pair's prompt counts once."""
        totals = super().totals()
        tokens = totals.tokens - self._store("train").facts["shared"]
        return totals._replace(tokens=tokens, squared_lengths=totals.squared_lengths * tokens // totals.tokens)

    def describe_example(self) -> dict[str, str]:
        pair = Pairs(self._first_row())[0]
        decode = self.preprocessor.decode
        lines = ["the first pair, with its trained tokens in [[ ]]:"]
        lines += ["(chosen)", summary.example(pair.chosen, decode)]
        lines += ["(rejected)", summary.example(pair.rejected, decode)]
        return {"example": "\n".join(lines)}


class VerdictCorpus(_PreferenceCorpus):
    noun = "replies"
    writer = VerdictWriter

    def samples(self, split: Split) -> Verdicts:
        return Verdicts(self._chats(split))

    @classmethod
    def check_together(cls, corpora: Sequence[SingleCorpus]) -> None:
        """One source of a mix may have one label, if another has the other."""
        sets: list[Any] = [corpus.samples("train") for corpus in corpora]
        desirable = sum(samples.desirable() for samples in sets)
        total = sum(map(len, sets))
        if desirable in (0, total):
            names = " and ".join(corpus.name for corpus in corpora)
            raise InputError(
                f"{names}: all the {total:,} replies to train on have the label "
                f"{'true' if desirable else 'false'}, and KTO needs both. Add some of the other, or to learn good "
                "replies alone, use +recipe=sft."
            )

    def describe(self) -> dict[str, str]:
        samples = self.samples("train")
        desirable = samples.desirable()
        return super().describe() | {"labels": f"{desirable:,} desirable and {len(samples) - desirable:,} undesirable"}

    def describe_example(self) -> dict[str, str]:
        first = Verdicts(self._first_row())[0]
        kind = "desirable" if first.is_desirable else "undesirable"
        example = summary.example(first.reply, self.preprocessor.decode)
        return {"example": f"the first reply, which is {kind}, with its trained tokens in [[ ]]:\n{example}"}
