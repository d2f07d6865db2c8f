"""Giving a sample the one before it in its update, whichever micro-batch and rank that one goes to."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class WithPrevious(NamedTuple):
    sample: Any
    previous: Any


class LinkedIndex(int):
    """A sample's index that also has the index of the one before it."""

    previous: int


def linked(indices: Sequence[int]) -> list[int]:
    """An update's indices, linked. The last comes before the first."""
    found: list[int] = []
    for place, index in enumerate(indices):
        link = LinkedIndex(index)
        link.previous = indices[place - 1]
        found.append(link)
    return found
