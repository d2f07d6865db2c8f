"""Dealing an update's samples to ranks and micro-batches by their lengths, so that all get about equal work."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

Deal = list[list[list[int]]]
"""For each rank, for each of its micro-batches, the places of its samples in the update."""


def by_tokens(
    lengths: Sequence[int], ranks: int, steps: int, most_samples: int, most_tokens: int | None, padded: bool
) -> Deal:
    """`steps` micro-batches for each rank that has the samples for them, and more if `most_tokens` needs them.

    With `padded`, a micro-batch costs its longest sample for each, so samples of like lengths go together.
    """
    token_limit = most_tokens or math.inf
    longest_first = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    shares = _balanced(longest_first, lengths, ranks, steps * most_samples, math.inf)

    def divide(share: list[int], count: int) -> list[list[int]]:
        if padded:
            even_size = math.ceil(len(share) / count)
            return _consecutive(share, lengths, min(most_samples, even_size), token_limit)
        return _balanced(share, lengths, count, most_samples, token_limit)

    for share in shares:
        tokens = sum(min(lengths[place], token_limit) for place in share)
        steps = max(steps, math.ceil(tokens / token_limit))
    # The samples may not fit so tightly. Every rank then divides its share into as many as the fullest needs.
    steps = max(len(divide(share, steps)) for share in shares)

    deal = []
    for share in shares:
        micro_batches = divide(share, max(steps, 1))
        deal.append([sorted(places) for places in micro_batches if places])
    return deal


class _Load(NamedTuple):
    """What one group holds so far. The lightest sorts first."""

    tokens: int
    samples: int
    group: int


def _balanced(
    places: list[int], lengths: Sequence[int], count: int, most_samples: int, token_limit: float
) -> list[list[int]]:
    """Gives each sample to the lightest of `count` groups, or to a new group if none has room."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [_Load(0, 0, group) for group in range(count)]
    for place in places:
        length = lengths[place]
        if not loads or not _has_room(loads[0], length, token_limit):
            heapq.heappush(loads, _Load(0, 0, len(groups)))
            groups.append([])
        tokens, samples, group = heapq.heappop(loads)
        groups[group].append(place)
        if samples + 1 < most_samples:
            heapq.heappush(loads, _Load(tokens + length, samples + 1, group))
    return groups


def _has_room(load: _Load, length: int, token_limit: float) -> bool:
    """An empty group takes any sample, even one that is longer than the limit."""
    return load.samples == 0 or load.tokens + length <= token_limit


def _consecutive(
    longest_first: list[int], lengths: Sequence[int], most_samples: int, token_limit: float
) -> list[list[int]]:
    """Fills one group after another. Each is padded to its first sample, which is its longest."""

    def is_full(group: list[int]) -> bool:
        tokens_with_one_more = (len(group) + 1) * lengths[group[0]]
        return len(group) == most_samples or tokens_with_one_more > token_limit

    groups: list[list[int]] = []
    for place in longest_first:
        if not groups or is_full(groups[-1]):
            groups.append([])
        groups[-1].append(place)
    return groups
