"""A data set of named sources with weights. Each source has its own epochs, and its own evaluation loss."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from operator import attrgetter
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
    """Text for the summary that a run opens with."""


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
        for name, source in self.sources.items():
            if not len(source.samples):
                raise InputError(f"The source {name} of the mix has no samples. Give it some, or leave it out.")
        super().__init__(source.samples for source in self.sources.values())
        # As decimals, so that 0.8 and 0.2 are exactly 4 and 1.
        weights = {name: Fraction(str(source.weight)) for name, source in self.sources.items()}
        total = sum(weights.values())
        self.shares = {name: weight / total for name, weight in weights.items()}
        denominator = math.lcm(*(share.denominator for share in self.shares.values()))
        self._since = 0
        """The position from which the present weights count."""
        self._entries = tuple(
            _Entry(name, source.fingerprint or name, int(self.shares[name] * denominator), 0)
            for name, source in self.sources.items()
        )
        """One for each source, and after those one for each that has left the mix."""

    def __str__(self) -> str:
        return ", ".join(f"{name} {float(share):.12g}" for name, share in self.shares.items())

    def draw(self, seed: int, shuffle: bool, start: int, count: int) -> order.Draws:
        """The indices and seeds of `count` samples of the endless stream, from `start` on."""
        entries = self._entries[: len(self.sources)]
        block = functools.partial(_block, entries, self._firsts, seed, shuffle)
        size = interleave.block_size([entry.weight for entry in entries])
        return order.from_blocks(block, size, max(start - self._since, 0), count)

    def describe(self, position: int) -> dict[str, str]:
        """The summary's lines, for a run that ends at `position`."""
        lines = {}
        for entry in _advanced(self._entries, position - self._since)[: len(self.sources)]:
            source = self.sources[entry.name]
            percent = 100 * float(self.shares[entry.name])
            epochs = text.rate(entry.before / len(source.samples))
            lines[f"source {entry.name}"] = f"{percent:.3g}% of the samples, {epochs} epochs of {source.about}"
        return lines

    def state_dict(self) -> dict[str, Any]:
        """`sizes` is for the model card."""
        sizes = {name: len(source.samples) for name, source in self.sources.items()}
        return {"since": self._since, "sources": [entry._asdict() for entry in self._entries], "sizes": sizes}

    def go_on(self, state: Mapping[str, Any] | None, fingerprint: str, position: int) -> None:
        """Takes over at `position` from a saved mix, or with no `state` from one data set with that `fingerprint`.

        If the mix has changed, the new shares count from here, and each source goes on from the sample that it was at.
        """
        if state:
            saved = [_Entry(**entry) for entry in state["sources"]]
            since = state["since"]
        else:
            saved = [_Entry("", fingerprint, weight=1, before=0)]
            since = 0
        present = self._entries[: len(self.sources)]
        if _active(saved) != _active(present):
            saved = _advanced(saved, position - since)
            since = position

        before, unmatched = _match(present, saved)
        for entry in present:
            if entry.name not in before:
                log.info(
                    "The source %s is none that the run has read so far, so it starts at its first sample.", entry.name
                )
        continued = [entry._replace(before=before.get(entry.name, 0)) for entry in present]
        departed = [entry._replace(weight=0) for entry in unmatched]
        self._since = since
        self._entries = (*continued, *departed)


def _active(entries: Sequence[_Entry]) -> list[tuple[str, str, int]]:
    """All that decides the order of a mix's samples."""
    return [(entry.name, entry.fingerprint, entry.weight) for entry in entries if entry.weight]


def _match(present: Sequence[_Entry], saved: Sequence[_Entry]) -> tuple[dict[str, int], list[_Entry]]:
    """Finds each present source among the saved ones: by its name and content, or else by its content alone.

    Returns the samples that each one found has given, by its present name, and the saved entries that are left.
    """
    before: dict[str, int] = {}
    unmatched = list(saved)
    for key in (attrgetter("name", "fingerprint"), attrgetter("fingerprint")):
        for entry in present:
            matches = [earlier for earlier in unmatched if key(earlier) == key(entry)]
            if matches and entry.name not in before:
                before[entry.name] = matches[0].before
                unmatched.remove(matches[0])
    return before, unmatched


def _advanced(entries: Sequence[_Entry], samples: int) -> list[_Entry]:
    """The entries once their mix has given that many more samples."""
    counts = interleave.counts_at([entry.weight for entry in entries], samples)
    return [entry._replace(before=entry.before + count) for entry, count in zip(entries, counts, strict=True)]


@functools.lru_cache(maxsize=2)
def _block(entries: tuple[_Entry, ...], firsts: tuple[int, ...], seed: int, shuffle: bool, number: int) -> order.Draws:
    """The indices and seeds of one block of the mix's positions."""
    weights = [entry.weight for entry in entries]
    size = interleave.block_size(weights)
    counts = interleave.counts_at(weights, number * size)
    sources = np.array(interleave.following(weights, counts, size))
    indices, seeds = np.empty((2, size), np.uint64)
    for source in np.unique(sources).tolist():
        entry = entries[source]
        places = sources == source
        # The same samples under a second name would otherwise come in the same order.
        twins = sum(other.fingerprint == entry.fingerprint for other in entries[:source])
        positions = np.arange(places.sum(), dtype=np.uint64) + np.uint64(entry.before + counts[source])
        span = range(firsts[source], firsts[source + 1])
        indices[places], seeds[places] = order.at(seed + twins, span, shuffle, positions)
    return indices.tolist(), seeds.tolist()
