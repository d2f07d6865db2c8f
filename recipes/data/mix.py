"""`data.mix`: a corpus for each source, all with the run's one tokenizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.data import mix
from gacc.recipes.data import cache
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.data.holdout import selection
from gacc.recipes.data.preprocessor import Preprocessor
from gacc.recipes.data.single import SingleCorpus
from gacc.recipes.data.sources.source import Split
from gacc.recipes.settings import trained_sources


class MixedCorpus(Corpus):
    def __init__(self, preprocessor: Preprocessor, kind: type[SingleCorpus]) -> None:
        super().__init__(preprocessor, preprocessor.data)
        sections = preprocessor.inputs.mix
        self.corpora = {name: kind(preprocessor, section, self._held_out) for name, section in sections.items()}
        self._weights = trained_sources(self.data)
        self._overall = kind(preprocessor)
        """The corpus of `data.eval_path`. It has nothing to train on."""
        self._held_out_by_key: selection.SpansByKey | None = None

    def _held_out(self) -> selection.SpansByKey:
        """What any source holds out, and so none may train on."""
        if self._held_out_by_key is None:
            self._held_out_by_key = selection.joined(corpus.held_out for corpus in self.corpora.values())
        return self._held_out_by_key

    def check(self) -> None:
        self._overall.check_together([self.corpora[name] for name in self._weights])

    def samples(self, split: Split) -> Sequence[Any]:
        return self._training_samples() if split == "train" else self._eval_samples()

    def _numeric_weights(self) -> dict[str, float]:
        return {
            name: len(self.corpora[name].samples("train")) if weight == "size" else weight
            for name, weight in self._weights.items()
        }

    def _training_samples(self) -> Sequence[Any]:
        sources = {}
        for name, weight in self._numeric_weights().items():
            corpus = self.corpora[name]
            sources[name] = mix.Source(corpus.samples("train"), weight, corpus.fingerprint(), corpus.describe_in_mix())
        return mix.Mix(sources)

    def _eval_samples(self) -> Sequence[Any]:
        """The overall scores are those of `data.eval_path`, or else the sources' scores weighted as in training."""
        sources = {}
        weights = self._numeric_weights()
        if self.data.eval_path:
            sources[""] = mix.Source(self._overall.samples("eval"))
            weights = {}
        for name, corpus in self.corpora.items():
            if samples := corpus.samples("eval"):
                sources[name] = mix.Source(samples, weights.get(name, 0))
        if not any(source.weight for source in sources.values()):
            return ()
        return mix.Mix(sources)

    def fingerprint(self) -> str:
        return cache.digest([self.corpora[name].fingerprint() for name in self._weights])[:16]

    def eval_fingerprint(self) -> str:
        if self.data.eval_path:
            return self._overall.eval_fingerprint()
        return cache.digest([self.corpora[name].eval_fingerprint() for name in self._weights])[:16]

    def id_counts(self, split: Split) -> list[NDArray[np.int64]]:
        counts = self._overall.id_counts(split)
        for corpus in self.corpora.values():
            counts += corpus.id_counts(split)
        return counts

    def framing_ids(self) -> list[int]:
        return self._overall.framing_ids()

    def workload(self) -> tuple[int, float] | None:
        if not any(corpus.is_read() for corpus in self.corpora.values()):
            return None
        tokens = trained_tokens = squared_lengths = 0.0
        for name, weight in self._weights.items():
            totals = self.corpora[name].totals()
            if totals is None:
                return None
            share = totals.samples if weight == "size" else weight
            tokens += share * totals.tokens / totals.samples
            trained_tokens += share * totals.trained_tokens / totals.samples
            squared_lengths += share * totals.squared_lengths / totals.samples
        return int(squared_lengths / tokens), trained_tokens / tokens

    def describe(self) -> dict[str, str]:
        text = f"a mix of {', '.join(self._weights)}"
        if only_scored := [name for name in self.corpora if name not in self._weights]:
            text += f"; {', '.join(only_scored)} only for evaluation"
        first = self.corpora[next(iter(self._weights))]
        return {
            "text": text,
            **self.preprocessor.inputs.describe(),
            **self._overall.describe_eval_path(),
            **self.preprocessor.describe(),
            **first.describe_example(),
        }
