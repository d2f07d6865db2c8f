"""The samples of a split, as views of a `Store`. None needs a table that grows with the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.data import order
from gacc.launcher.data.chained import Chained
from gacc.recipes.data.holdout.spliced import Spliced
from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.store import Store

HOLD_OUT_ONE_IN = 20
MAX_HELD_OUT = 1024

Tokens = NDArray[np.int64]


class ChainedRanges(Chained):
    """Several ranges, indexed as one sequence."""

    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges = [span for span in ranges if span]
        super().__init__(self.ranges)


def hold_out(rows: int, jitter: bool = False) -> dict[str, list[range]]:
    """Holds out rows spread evenly over the source: at least one, unless there is only one.

    `jitter` takes any row of each stretch, not its last, since labels often come in a repeating order.
    """
    count = min(max(rows // HOLD_OUT_ONE_IN, 1), MAX_HELD_OUT, rows - 1)
    back = [order.seed_of(i) % (rows // count) if jitter else 0 for i in range(count)]
    held = [(i + 1) * rows // count - 1 - back[i] for i in range(count)]
    train = [range(before + 1, after) for before, after in zip([-1, *held], [*held, rows], strict=True)]
    return {"train": train, "eval": [range(row, row + 1) for row in held]}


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
    tokens[: len(before)], tokens[len(before) : end], tokens[end:] = before, ids, after
    return tokens
