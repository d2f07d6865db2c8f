"""A data set of named sources with weights. Each source has its own epochs, and its own evaluation loss."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from gacc.launcher.config.nodes import check_weights
from gacc.launcher.data import interleave, order
from gacc.launcher.data.chained import Chained
from gacc.launcher.errors import InputError
from gacc.launcher.io import text

log = logging.getLogger(__name__)


class Source(NamedTuple):
    samples: Sequence[Any]
    weight: float = 1.0
    fingerprint: str = ""
    """Identifies the samples, so that they keep their place when the mix changes. By default the name does."""
    about: str = ""
    """Text for the plan."""


class _Entry(NamedTuple):
    """A source as a checkpoint records it. One that has left the mix stays, at weight 0, in case it comes back."""

    name: str
    fingerprint: str
    weight: int
    before: int
    """The samples that it gave before the present weights began."""


class Mix(Chained):
    """A data set of named sources with weights. Its indices run through them by name, and `draw` interleaves them."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = {
            name: source._replace(about=source.about or f"{len(source.samples):,} samples")
            for name, source in sorted(sources.items())
        }
        check_weights("The mix", {name: source.weight for name, source in self.sources.items()})
        if empty := [name for name, source in self.sources.items() if not len(source.samples)]:
            raise InputError(f"The source {empty[0]} of the mix has no samples. Give it some, or leave it out.")
        super().__init__(source.samples for source in self.sources.values())
        # As decimals, so that 0.8 and 0.2 are exactly 4 and 1.
        weights = {name: Fraction(str(source.weight)) for name, source in self.sources.items()}
        total = sum(weights.values())
        self.shares = {name: weight / total for name, weight in weights.items()}
        whole = math.lcm(*(share.denominator for share in self.shares.values()))
        self._since = 0
        self._entries = tuple(
            _Entry(name, source.fingerprint or name, int(self.shares[name] * whole), 0)
            for name, source in self.sources.items()
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {float(share):.12g}" for name, share in self.shares.items())

    def draw(self, seed: int, shuffle: bool, start: int, count: int) -> order.Draws:
        """The indices and seeds of `count` samples of the endless stream, from `start` on."""
        entries = self._entries[: len(self.sources)]
        block = functools.partial(_block, entries, self._firsts, seed, shuffle)
        size = interleave.block_size([entry.weight for entry in entries])
        return order.from_blocks(block, size, max(start - self._since, 0), count)

    def describe(self, position: int) -> dict[str, str]:
        """The plan's lines, for a run that ends at `position`."""
        lines = {}
        for entry in _advanced(self._entries, position - self._since)[: len(self.sources)]:
            source, share = self.sources[entry.name], float(self.shares[entry.name])
            epochs = f"{100 * share:.3g}% of the samples, {text.rate(entry.before / len(source.samples))} epochs"
            lines[f"source {entry.name}"] = f"{epochs} of {source.about}"
        return lines

    def state_dict(self) -> dict[str, Any]:
        return {"since": self._since, "sources": [entry._asdict() for entry in self._entries]}

    def go_on(self, state: Mapping[str, Any] | None, fingerprint: str, position: int) -> None:
        """Takes over at `position` from a saved mix, or with no `state` from one data set with that `fingerprint`.

        If the mix has changed, the new shares count from here, and each source goes on from the sample that it was at.
        """
        saved = tuple(_Entry(**entry) for entry in state["sources"]) if state else (_Entry("", fingerprint, 1, 0),)
        since, own = state["since"] if state else 0, self._entries[: len(self.sources)]
        if [entry[:3] for entry in saved if entry.weight] == [entry[:3] for entry in own if entry.weight]:
            position, left = since, list(saved)
        else:
            left = _advanced(saved, position - since)
        before = {}
        for same in (slice(0, 2), slice(1, 2)):  # By name and content, then by content alone.
            for entry in own:
                earlier = next((each for each in left if each[same] == entry[same]), None)
                if earlier and entry.name not in before:
                    before[entry.name] = left.pop(left.index(earlier)).before
        for name in sorted({entry.name for entry in own} - before.keys()):
            log.info("The source %s is none that the run has read so far, so it starts at its first sample.", name)
        kept = (entry._replace(before=before.get(entry.name, 0)) for entry in own)
        self._since, self._entries = position, (*kept, *(entry._replace(weight=0) for entry in left))


def _advanced(entries: Sequence[_Entry], samples: int) -> list[_Entry]:
    counts = interleave.counts_at([entry.weight for entry in entries], samples)
    return [entry._replace(before=entry.before + count) for entry, count in zip(entries, counts, strict=True)]


@functools.lru_cache(maxsize=2)
def _block(entries: tuple[_Entry, ...], firsts: tuple[int, ...], seed: int, shuffle: bool, number: int) -> order.Draws:
    weights = [entry.weight for entry in entries]
    size = interleave.block_size(weights)
    counts = interleave.counts_at(weights, number * size)
    sources = np.array(interleave.following(weights, counts, size))
    indices, seeds = np.empty((2, size), np.uint64)
    for source in np.unique(sources).tolist():
        entry, places = entries[source], sources == source
        # The same samples under a second name would otherwise come in the same order.
        twins = sum(other.fingerprint == entry.fingerprint for other in entries[:source])
        positions = np.arange(places.sum(), dtype=np.uint64) + np.uint64(entry.before + counts[source])
        span = range(firsts[source], firsts[source + 1])
        indices[places], seeds[places] = order.at(seed + twins, span, shuffle, positions)
    return indices.tolist(), seeds.tolist()
