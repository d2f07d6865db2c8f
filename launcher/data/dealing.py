"""Dealing an update's samples to ranks and micro-batches by their lengths, so that all get about equal work."""

import heapq
import math
from collections.abc import Sequence

Deal = list[list[list[int]]]
"""For each rank, for each of its micro-batches, the places of its samples in the update."""


def by_tokens(
    lengths: Sequence[int], ranks: int, steps: int, most_samples: int, most_tokens: int | None, padded: bool
) -> Deal:
    """`steps` micro-batches for each rank that has the samples for them, and more if `most_tokens` needs them.

    With `padded`, a micro-batch costs its longest sample for each, so samples of like lengths go together.
    """
    limit = most_tokens or math.inf
    longest_first = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    shares = _balanced(longest_first, lengths, ranks, steps * most_samples, math.inf)

    def divide(share: list[int], count: int) -> list[list[int]]:
        if padded:
            return _runs(share, lengths, min(most_samples, math.ceil(len(share) / count)), limit)
        return _balanced(share, lengths, count, most_samples, limit)

    fewest = max(math.ceil(sum(min(lengths[place], limit) for place in share) / limit) for share in shares)
    steps = max(len(divide(share, max(steps, fewest))) for share in shares)
    return [[sorted(part) for part in divide(share, max(steps, 1)) if part] for share in shares]


def _balanced(places: list[int], lengths: Sequence[int], count: int, most: int, limit: float) -> list[list[int]]:
    """Gives each sample to the lightest of `count` parts, or to a new part if none has room."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, 0, index) for index in range(count)]
    for place in places:
        if not loads or (loads[0][1] and loads[0][0] + lengths[place] > limit):
            heapq.heappush(loads, (0, 0, len(parts)))
            parts.append([])
        tokens, samples, index = heapq.heappop(loads)
        parts[index].append(place)
        if samples + 1 < most:
            heapq.heappush(loads, (tokens + lengths[place], samples + 1, index))
    return parts


def _runs(places: list[int], lengths: Sequence[int], most: int, limit: float) -> list[list[int]]:
    parts: list[list[int]] = []
    for place in places:
        if not parts or len(parts[-1]) == most or (len(parts[-1]) + 1) * lengths[parts[-1][0]] > limit:
            parts.append([])
        parts[-1].append(place)
    return parts
