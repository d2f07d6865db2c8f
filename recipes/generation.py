"""Continuing prompts a token at a time, with the backbone's key-value cache where it has one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gacc.launcher.task import Batch
from gacc.launcher.task.writing import Predict, TooLong, Turn, Written
from gacc.recipes.backbones.backbone import Backbone
from gacc.recipes.backbones.cache import ROWS
from gacc.recipes.data.chat.preprocessor import ChatPreprocessor
from gacc.recipes.data.corpus import Corpus
from gacc.recipes.objectives import batches

_NO_LIMIT = 10_000_000
"""The largest `data.seq_len`."""
_LEAD = 16
"""The tokens of a prompt that are decoded with the new ones, whose first space would else be lost."""


@dataclass(frozen=True)
class Generator:
    corpus: Corpus
    backbone: Backbone
    ends: Collection[int]
    window: int | None
    """The most tokens that the model can take. Past that it sees a row's last ones, with no cache."""
    may_cache: bool

    def texts(self, prompts: Sequence[str], most: int, predict: Predict) -> list[str]:
        """For each prompt, the text of at most `most` new tokens, up to a stop token."""
        rows = [self.corpus.prompt(text) for text in prompts]
        together = self.backbone.cached_rows if self._caches else ROWS
        new = []
        for first in range(0, len(rows), together):
            new += self._continued(rows[first : first + together], most, predict)
        return [self.corpus.continuation(row, ids) for row, ids in zip(rows, new, strict=True)]

    def stream(self, turns: Sequence[Turn], most: int, predict: Predict) -> Iterator[Written]:
        preprocessor = self.corpus.preprocessor
        if isinstance(preprocessor, ChatPreprocessor):
            prompt = preprocessor.conversation(turns)
        else:
            prompt = preprocessor.prompt(turns[-1]["content"])
        room = self.backbone.fitted_length(self.window or _NO_LIMIT)
        if len(prompt) > room:
            raise TooLong(f"The prompt has {len(prompt):,} tokens, and the model has {room:,} positions. Shorten it.")
        return self._written(prompt, most, predict)

    def _written(self, prompt: list[int], most: int, predict: Predict) -> Iterator[Written]:
        lead = self._lead(prompt)
        new: list[int] = []
        for (token,) in islice(self._tokens([prompt], predict), most):
            has_ended = token in self.ends
            if not has_ended:
                new.append(token)
            yield Written(self.corpus.continuation(lead, new), has_ended)
            if has_ended:
                return

    def _lead(self, prompt: list[int]) -> list[int]:
        """The end of a prompt, from the start of a character. Some decoders spoil a whole run of bytes for one."""
        start = max(len(prompt) - _LEAD, 0)
        while start and self.corpus.tokenizer.backend.decode(prompt[start:]).startswith("\N{REPLACEMENT CHARACTER}"):
            start -= 1
            if len(prompt) - start > 2 * _LEAD:
                return prompt
        return prompt[start:]

    def _continued(self, prompts: Sequence[list[int]], most: int, predict: Predict) -> list[list[int]]:
        """The new ids for each prompt."""
        new: list[list[int]] = [[] for _ in prompts]
        unfinished = set(range(len(prompts)))
        for tokens in islice(self._tokens(prompts, predict), most):
            unfinished = {index for index in unfinished if tokens[index] not in self.ends}
            if not unfinished:
                break
            for index in unfinished:
                new[index].append(tokens[index])
        return new

    def _tokens(self, prompts: Sequence[list[int]], predict: Predict) -> Iterator[list[int]]:
        """Each step's token for every row, without end."""
        rows = [list(prompt) for prompt in prompts]
        cache = self.backbone.new_cache() if self._caches else None
        window = self.window or _NO_LIMIT
        while True:
            if cache is not None and max(map(len, rows)) <= window:
                tokens = predict(cache.batch(rows))
            else:
                tokens = predict(_whole([row[-window:] for row in rows]))
            yield tokens
            for row, token in zip(rows, tokens, strict=True):
                row.append(token)

    @property
    def _caches(self) -> bool:
        return self.may_cache and self.backbone.cached_rows > 0


def _whole(rows: Sequence[list[int]]) -> Batch:
    last_indices = [np.array([len(row) - 1]) for row in rows]
    return batches.ragged([np.array(row) for row in rows], last_indices, pack=False)
