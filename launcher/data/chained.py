"""Several sequences, indexed as one."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from gacc.launcher.data import fetching


class Chained(Sequence[Any]):
    def __init__(self, parts: Iterable[Sequence[Any]]) -> None:
        self._parts = list(parts)
        self._firsts = (0, *accumulate(map(len, self._parts)))
        """The index at which each part begins, and then the length."""

    @cached_property
    def draws_nothing(self) -> bool:
        return all(fetching.draws_nothing(part) for part in self._parts)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError as a list does.
        which = bisect_right(self._firsts, index) - 1
        return self._parts[which][index - self._firsts[which]]
