"""Which rows are held out of a source that has no copies, as ranges, so that no table grows with the source."""

from collections.abc import Sequence

from gacc.launcher.data import order
from gacc.launcher.data.chained import Chained

HOLD_OUT_ONE_IN = 20
MAX_HELD_OUT = 1024


class ChainedRanges(Chained):
    """Several ranges, indexed as one sequence."""

    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges = [span for span in ranges if span]
        super().__init__(self.ranges)


def hold_out(rows: int, jitter: bool = False) -> dict[str, list[range]]:
    """The rows of each split. Those held out are spread evenly: at least one, unless there is only one.

    `jitter` takes any row of each stretch, not its last, since labels often come in a repeating order.
    """
    count = min(max(rows // HOLD_OUT_ONE_IN, 1), MAX_HELD_OUT, rows - 1)
    held = []
    for stretch in range(count):
        row = (stretch + 1) * rows // count - 1
        if jitter:
            row -= order.seed_of(stretch) % (rows // count)
        held.append(row)
    train = [range(before + 1, after) for before, after in zip([-1, *held], [*held, rows], strict=True)]
    return {"train": train, "eval": [range(row, row + 1) for row in held]}
