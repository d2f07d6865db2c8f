"""Some spans of a source's tokens, read as one stream. Spans are arrays of [count, 2]: each one's start and stop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.recipes.data.sources.token_files import TokenFiles
from gacc.recipes.data.tokenised.store import Store

Spans = NDArray[np.int64]


def as_spans(pairs: Any) -> Spans:
    return np.array(pairs, np.int64).reshape(-1, 2)


def gaps(spans: Spans, length: int) -> Spans:
    """What is left of 0 to `length` without `spans`, which may overlap and come in any order."""
    starts, stops = spans[np.argsort(spans[:, 0])].T
    gap_starts = np.append(0, np.maximum.accumulate(stops))
    gap_stops = np.append(starts, length)
    found = np.stack([gap_starts, gap_stops], axis=1)
    left: Spans = found[found[:, 0] < found[:, 1]]
    return left


class Splice:
    """Maps places between a source and the stream that some of its spans make."""

    def __init__(self, spans: Spans) -> None:
        self._spans = spans
        self._firsts = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def in_source(self, start: int, stop: int) -> Spans:
        """The spans of the source that make this span of the stream."""
        first = np.searchsorted(self._firsts, start, "right") - 1
        end = np.searchsorted(self._firsts, stop)
        spans = self._spans[first:end].copy()
        spans[0, 0] += start - self._firsts[first]
        spans[-1, 1] -= self._firsts[end] - stop
        return spans

    def in_stream(self, spans: Spans) -> Spans:
        """Where spans of the source are in the stream. Each lies within one of its own, which must be in order."""
        within = np.searchsorted(self._spans[:, 0], spans[:, 0], "right") - 1
        moved: Spans = spans + (self._firsts[within] - self._spans[within, 0])[:, None]
        return moved


class Spliced:
    """The tokens of a splice, which `tokens[start:stop]` reads as it does those of a store."""

    def __init__(self, store: Store | TokenFiles, splice: Splice) -> None:
        self._store = store
        self._splice = splice

    @property
    def tokens(self) -> "Spliced":
        return self

    def __getitem__(self, span: slice) -> NDArray[Any]:
        spans = self._splice.in_source(span.start, span.stop).tolist()
        parts = [self._store.tokens[start:stop] for start, stop in spans]
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")
