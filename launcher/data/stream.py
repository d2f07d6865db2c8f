"""A training set with no length, as samples by their numbers.

Every rank reads all of the stream, in one pass, and keeps its share. An update is therefore the same on any layout.
"""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from gacc.launcher.data import order, samples
from gacc.launcher.data.fetching import copied, seed_for_fetching
from gacc.launcher.errors import BadSample, InputError
from gacc.launcher.io.text import first_line
from gacc.launcher.task.abilities import supports

log = logging.getLogger(__name__)

_ENDLESS = 1 << 62
"""A length at which no run reaches a second epoch."""


class Stateful(Protocol):
    """A stream that can go back to a place without reading all that comes before it."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Ended(BadSample):
    """The stream has no more samples."""


class Bookmark(NamedTuple):
    """A place in a stream."""

    state: Any = None
    """The stream's own `state_dict()` at this place, if it has one."""
    digest: str | None = None
    """The digest of the sample that comes next. None at the end."""


class Window:
    """Some samples of a stream, which a loader worker can be sent."""

    draws_nothing = True
    """The stream seeds the generators as it reads, and indexing only looks a sample up."""

    def __init__(self, held: dict[int, Any], origin: int = 0) -> None:
        self.held = held
        self.origin = origin
        """The samples that the run had taken before this stream began."""

    def __getitem__(self, index: int) -> Any:
        """The sample with that index. The first is copied, since it serves again as an example and a filler."""
        if index == 0:
            return copied(self.held[0])
        return self.held[index]

    def pickled(self) -> bytes:
        """Pickles the window now, since a failure in the loader's own thread would leave the run waiting."""
        try:
            return samples.pickled(self)
        except Exception as error:
            raise InputError(
                f"The stream's samples cannot be sent to loader workers: {first_line(error)}. Set data.workers=0."
            ) from None

    def draw(self, seed: int, shuffle: bool, start: int, count: int) -> order.Draws:
        """The indices and seeds that a list of the same samples has, when it is not shuffled."""
        return order.draw(seed, _ENDLESS, False, max(start - self.origin, 0), count)


class Stream(Window):
    """Reads on as far as it is asked to. Samples stay until `take` passes them, and the first stays for good."""

    def __init__(self, source: Iterable[Any], seed: int) -> None:
        super().__init__({})
        self._source: Any = source
        self._seed = seed
        self.is_stateful = supports(source, Stateful)
        self._bookmarks: dict[int, Bookmark] = {}
        self._samples: Iterator[Any] | None = None
        self._read = 0
        """The number of samples that have been read, which is the index of the next."""
        self._fault: Exception | None = None
        """What ended the stream. Each further read raises it again."""
        self.first = self.bookmark(0)
        if self._fault is not None:
            raise self._fault

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty window: a loader worker gets its samples with each update."""
        return Window, ({},)

    def __getitem__(self, index: int) -> Any:
        self._read_to(index)
        return super().__getitem__(index)

    def _read_to(self, index: int) -> None:
        for place in range(self._read, index + 1):
            self.held[place] = self._next()

    def _next(self) -> Any:
        if self._fault is None:
            _, (seed,) = order.draw(self._seed, _ENDLESS, False, self._read, 1)
            seed_for_fetching(seed)
            try:
                if self._samples is None:
                    self._samples = iter(self._source)
                sample = next(self._samples)
                self._read += 1
                return sample
            except StopIteration:
                self._fault = Ended(f"The task's stream ended after {self._read:,} samples.")
            except Exception as error:
                self._fault = error
        raise self._fault

    def bookmark(self, position: int) -> Bookmark:
        """The place after `position` samples of the run. It reads one sample ahead."""
        index = position - self.origin
        if index in self._bookmarks:
            return self._bookmarks[index]
        state = None
        if self.is_stateful and index == self._read:
            state = copy.deepcopy(self._source.state_dict())
        with contextlib.suppress(Exception):  # It is raised again for the update that needs the sample.
            self._read_to(index)
        digest = samples.digest(self.held[index]) if index in self.held else None
        self._bookmarks[index] = Bookmark(state, digest)
        return self._bookmarks[index]

    def take(self, start: int, count: int, wanted: Iterable[int]) -> Window:
        """Passes the samples of an update, and returns those with the `wanted` indices and the stream's first."""
        self.bookmark(start)
        kept = {0: self.held[0]} | dict.fromkeys(wanted)
        first = start - self.origin
        for index in range(first, first + count):
            sample = self[index]
            if index in kept:
                kept[index] = sample
            if index != 0:
                del self.held[index]
        return Window(kept, self.origin)

    def forget(self, position: int) -> None:
        """Drops the bookmarks before `position`, which no checkpoint will need."""
        first = position - self.origin
        self._bookmarks = {index: mark for index, mark in self._bookmarks.items() if index >= first}

    def go_to(self, position: int, saved: Bookmark) -> bool:
        """Goes to a checkpoint's place. Returns whether the next sample there is the one that it was."""
        index = position - self.origin
        if self.is_stateful and saved.state is not None and index:
            self._load(saved.state, index)
            self._bookmarks[index] = saved._replace(digest=self.bookmark(position).digest)
            if saved.digest in (None, self._bookmarks[index].digest):
                return True
            log.warning("The stream's load_state_dict does not lead to the sample that came next, so it is not used.")
            self.rewind()
        if index > self._read:
            log.info("Reading the stream's first %s samples again, to find its place.", f"{index:,}")
        while self._read < index:
            self._next()
        return saved.digest in (None, self.bookmark(position).digest)

    def rewind(self) -> None:
        """Puts a stream with a state back to where it began."""
        if self.is_stateful:
            self._load(self.first.state, 0)

    def _load(self, state: Any, index: int) -> None:
        self._samples = None  # First, since a generator may change the state as it closes.
        self._source.load_state_dict(copy.deepcopy(state))
        self.held = {0: self.held[0]}
        self._bookmarks = {}
        self._read = index
        self._fault = None
