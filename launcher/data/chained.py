"""Several sequences, indexed as one. It imports no torch, so that tokenising needs none."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any


class Chained(Sequence[Any]):
    def __init__(self, parts: Iterable[Sequence[Any]]) -> None:
        self._parts = list(parts)
        self._firsts = (0, *accumulate(map(len, self._parts)))
        """The index at which each part begins, and then the length."""

    @property
    def sequences(self) -> Sequence[Sequence[Any]]:
        return self._parts

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError as a list does.
        which = bisect_right(self._firsts, index) - 1
        return self._parts[which][index - self._firsts[which]]
