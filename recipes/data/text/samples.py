"""Sequences of one length, as views of a source's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gacc.recipes.data.holdout.ranges import ChainedRanges
from gacc.recipes.data.holdout.spliced import Spliced
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.store import Store

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Windows(Sequence[Tokens]):
    """`width` consecutive tokens from each start, between `before` and `after`."""

    draws_nothing: ClassVar[bool] = True
    store: Store | TokenFiles | Spliced
    starts: ChainedRanges
    width: int
    before: list[int]
    after: list[int]

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        start = self.starts[index]
        return framed(self.before, self.store.tokens[start : start + self.width], self.after)


def framed(before: list[int], ids: NDArray[Any], after: list[int]) -> Tokens:
    tokens = np.empty(len(before) + len(ids) + len(after), np.int64)
    end = len(before) + len(ids)
    tokens[: len(before)] = before
    tokens[len(before) : end] = ids
    tokens[end:] = after
    return tokens
