"""Which source gives each sample of a mix: a pure function of the position and the weights.

After n samples, a source of share w has given floor(n w) or ceil(n w). So its sample number j has a window of
positions, from after (j - 1) / w up to j / w, and each position goes to the open window that closes first. That is
earliest-deadline-first scheduling, which meets every window.

No position needs the whole past. Every window is shorter than `_horizon`, so a start from that far back, with the
earliest deadlines taken as met, reaches the same state as a start from 0.
"""

import heapq
from collections.abc import Sequence


def _horizon(weights: Sequence[int]) -> int:
    """More positions than the longest window has."""
    lightest = min(weight for weight in weights if weight)
    return sum(weights) // lightest + 2


def block_size(weights: Sequence[int]) -> int:
    """How many positions to work out at once, so that neither the run-up nor each source's fixed cost dominates."""
    return max(512 * len(weights), _horizon(weights))


def counts_at(weights: Sequence[int], position: int) -> list[int]:
    """How many of the first `position` samples each source gives."""
    total = sum(weights)
    start = max(position - _horizon(weights), 0)
    counts = [start * weight // total for weight in weights]
    # Rounding down has left some positions before `start` open. They go to the windows that close first.
    begun = [source for source, weight in enumerate(weights) if start * weight % total]
    begun.sort(key=lambda source: _window(weights[source], total, counts[source])[1])
    for source in begun[: start - sum(counts)]:
        counts[source] += 1
    for source in following(weights, counts, position - start):
        counts[source] += 1
    return counts


def following(weights: Sequence[int], counts: Sequence[int], length: int) -> list[int]:
    """The sources of the next `length` samples, when each has given `counts`."""
    total = sum(weights)
    first = sum(counts)
    given = list(counts)
    # Two heaps: the windows that are yet to open, as (opens, closes, source), and the open ones, as (closes, source).
    waiting = [(*_window(weight, total, given[source]), source) for source, weight in enumerate(weights) if weight]
    heapq.heapify(waiting)
    ready: list[tuple[int, int]] = []
    sources = []
    for position in range(first, first + length):
        while waiting and waiting[0][0] <= position:
            _, closes, source = heapq.heappop(waiting)
            heapq.heappush(ready, (closes, source))
        _, source = heapq.heappop(ready)
        sources.append(source)
        given[source] += 1
        heapq.heappush(waiting, (*_window(weights[source], total, given[source]), source))
    return sources


def _window(weight: int, total: int, given: int) -> tuple[int, int]:
    """The first position that a source's next sample may have, and the one that it must come before."""
    opens = given * total // weight
    closes = ((given + 1) * total + weight - 1) // weight  # Rounds up, exactly: the weights may be huge.
    return opens, closes
