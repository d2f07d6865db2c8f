"""Which rows are held out of a source that has no copies, as ranges, so that no table grows with the source."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gacc.launcher.data import order
from gacc.launcher.data.chained import Chained
from gacc.launcher.errors import InputError

HOLD_OUT_ONE_IN = 20
MAX_HELD_OUT = 1024


class ChainedRanges(Chained):
    """Several ranges, indexed as one sequence."""

    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges = [span for span in ranges if span]
        super().__init__(self.ranges)


class Size(NamedTuple):
    """How much of a source is held out."""

    asked: float | None = None
    """`data.holdout`: a share below 1, or a count."""
    source: str = "the source"
    """What messages call the source."""

    def count(self, rows: int, noun: str = "rows") -> int:
        """How many of `rows` that is. A share is rounded up. The default is at least one of two or more."""
        if self.asked is None:
            return max(min(max(rows // HOLD_OUT_ONE_IN, 1), MAX_HELD_OUT, rows - 1), 0)
        count = math.ceil(round(self.asked * rows, 9)) if self.asked < 1 else int(self.asked)
        if count and count >= rows:
            raise InputError(
                f"data.holdout={self.asked} would hold out {count:,} {noun} of {self.source}, which has {rows:,}, "
                "and leave none to train on. Lower it, or set it to 0 to hold out none."
            )
        return count


def hold_out(rows: int, jitter: bool = False, count: int | None = None) -> dict[str, list[range]]:
    """The rows of each split. `count` of them are held out, or else the default number, spread evenly.

    `jitter` takes any row of each stretch, not its last, since labels often come in a repeating order.
    """
    if count is None:
        count = Size().count(rows)
    held = [(stretch + 1) * rows // count - 1 for stretch in range(count)]
    if jitter and count:
        seeds = order.mix(np.arange(count, dtype=np.uint64)) >> np.uint64(33)
        held = [row - seed % (rows // count) for row, seed in zip(held, seeds.tolist(), strict=True)]
    train = [range(before + 1, after) for before, after in zip([-1, *held], [*held, rows], strict=True)]
    return {"train": train, "eval": [range(row, row + 1) for row in held]}
