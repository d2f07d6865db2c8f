"""How an update's samples are divided among ranks and micro-batches."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, Protocol

from gacc.launcher.data import dealing
from gacc.launcher.errors import InputError


class Accumulation(Protocol):
    """Optional: `deal(lengths, ranks, padded)` takes the place of `split` for a task with `length(sample)`."""

    def split(self, samples: int, ranks: int) -> list[list[int]]:
        """For each rank, the sizes of its micro-batches. They add up to `samples`; any may be 0."""


def checked_split(accumulation: Accumulation, samples: int, ranks: int) -> list[list[int]]:
    """The strategy's split, checked, with rows of one length and no step that is empty on every rank."""
    sizes = accumulation.split(samples, ranks)
    all_sizes = list(itertools.chain.from_iterable(sizes))
    are_counts = all(isinstance(size, Integral) and size >= 0 for size in all_sizes)
    if len(sizes) != ranks or not are_counts or sum(all_sizes) != samples:
        raise InputError(
            f"accumulation._target_: split({samples}, {ranks}) must give {ranks} lists of whole numbers that add up "
            f"to {samples}, and gave {sizes}."
        )
    steps = [step for step in itertools.zip_longest(*sizes, fillvalue=0) if any(step)]
    return [[step[rank] for step in steps] for rank in range(ranks)]


def deals(accumulation: Accumulation) -> bool:
    """Whether a strategy deals by length. A subclass that overrides only `split` means its sizes to hold."""
    for kind in type(accumulation).__mro__:
        if "deal" in vars(kind):
            return True
        if "split" in vars(kind):
            return False
    return False


def checked_deal(accumulation: Any, lengths: Sequence[int], padded: bool, ranks: int) -> dealing.Deal:
    """The strategy's deal, checked, with rows of one length whose empty micro-batches come last."""
    rows = []
    dealt: list[int] = []
    for row in accumulation.deal(lengths, ranks, padded):
        micro_batches = [list(places) for places in row if len(places)]
        rows.append(micro_batches)
        dealt.extend(itertools.chain.from_iterable(micro_batches))
    if len(rows) != ranks or sorted(dealt) != list(range(len(lengths))):
        raise InputError(
            f"accumulation._target_: deal must give {ranks} lists of micro-batches that hold each place from 0 to "
            f"{len(lengths) - 1} once, and gave {rows}."
        )
    steps = max(len(row) for row in rows)
    for row in rows:
        row.extend([] for _ in range(steps - len(row)))
    return rows


def divide(total: int, parts: int) -> list[int]:
    """Sizes that add up to `total` and differ by at most 1. The larger come first."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)


@dataclass
class EvenSplit:
    steps: int | Literal["auto"] = "auto"
    micro_batch: int = 16
    micro_tokens: int | None = field(default=None, kw_only=True)

    def split(self, samples: int, ranks: int) -> list[list[int]]:
        shares = divide(samples, ranks)
        largest = max(shares[0], 1)
        steps = math.ceil(largest / self.micro_batch) if self.steps == "auto" else min(self.steps, largest)
        return [divide(share, steps) for share in shares]

    def deal(self, lengths: Sequence[int], ranks: int, padded: bool) -> dealing.Deal:
        steps = len(self.split(len(lengths), ranks)[0])
        most_samples = self.micro_batch if self.steps == "auto" else len(lengths)
        return dealing.by_tokens(lengths, ranks, steps, most_samples, self.micro_tokens, padded)
