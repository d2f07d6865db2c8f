"""One rank's micro-batches for each update."""

import contextlib
import itertools
import operator
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from gacc.launcher.cluster import signals
from gacc.launcher.data import dealing, order, parts
from gacc.launcher.data.fetching import fetch, seed_generators
from gacc.launcher.data.mix import Mix
from gacc.launcher.data.stream import Stream, Window
from gacc.launcher.errors import BadSample, InputError
from gacc.launcher.task import Batch, Task, has_method, pads

Span = tuple[int, int] | tuple[int, int, Window | bytes]
"""The position and the number of an update's samples and, if they come from a stream, the samples themselves."""


class MicroBatch(NamedTuple):
    batch: Batch | None = None
    """None if this rank has no samples here."""
    terms: int = 0
    indices: tuple[int, ...] = ()
    filler: bool = False
    """Another rank's sample, run at weight 0 so that this rank joins the collectives of a forward."""
    tokens: int = 0
    fault: str | None = None
    """Why this rank's samples could not be read. It then takes part in the update with none."""
    seeds: tuple[int, ...] = ()
    places: tuple[int, ...] = ()
    """Where each sample stands among those of the update."""


class Part(NamedTuple):
    """The samples of one micro-batch."""

    indices: list[int]
    seeds: list[int]
    places: Sequence[int]


def raise_fault(faults: Iterable[str | None]) -> None:
    """Raises the first of all the ranks' faults, if there is one."""
    if fault := next(filter(None, faults), None):
        raise BadSample(fault)


def _whole(value: Any, method: str, meaning: str) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= 0:
            return number
    raise InputError(f"The task's {method} returned {value!r}. Return {meaning}, as an int.")


@dataclass(eq=False)
class BatchLoader(Dataset[list[MicroBatch]]):
    """Collates one rank's micro-batches. `loader[start, count]` is its share of those samples of the run."""

    task: Task
    samples: Any
    """A sequence, a `Mix` or a `Stream`."""
    batch_size: int
    split: Callable[[int], list[list[int]]]
    """From a number of samples to the sizes of each rank's micro-batches."""
    seed: int
    shuffle: bool
    rank: int
    fill: bool
    """Whether an empty micro-batch gets a filler."""
    workers: int = 0
    pin: bool = False
    by_length: Callable[[Sequence[int], bool], dealing.Deal] | None = None
    """Takes the place of `split`: from the samples' lengths, and whether the task pads them, to their deal."""

    def __getitem__(self, span: Span) -> list[MicroBatch]:
        start, count, *window = span
        samples = next((pickle.loads(each) if isinstance(each, bytes) else each for each in window), None)
        return (self if samples is None else replace(self, samples=samples))._micro_batches(start, count)

    def _micro_batches(self, start: int, count: int) -> list[MicroBatch]:
        shares = [Part([], [], [])]
        try:
            shares = self.share(start, count, self.rank)
            return [self._collate(*part) if part.indices else self._empty(start) for part in shares]
        except BadSample as error:
            fault = str(error)
        try:
            return [self._empty(0)._replace(fault=fault)] * len(shares)
        except BadSample:  # The other ranks do not know of it, so no save may follow.
            raise InputError(fault) from None

    def _empty(self, position: int) -> MicroBatch:
        return self.filler(position) if self.fill else MicroBatch()

    def filler(self, position: int = 0) -> MicroBatch:
        """One sample that is not this rank's to train on."""
        indices, seeds = self.draw(0 if isinstance(self.samples, Window) else position, 1)
        lent = self._collate(indices[:1], seeds[:1])
        return MicroBatch(lent.batch, filler=True, seeds=lent.seeds)

    def share(self, start: int, count: int, rank: int) -> list[Part]:
        """The samples of each of a rank's micro-batches. Only dealing by length draws the other ranks'."""
        if self.by_length is None:
            sizes = self.split(count)
            firsts = itertools.accumulate(sizes[rank], initial=sum(map(sum, sizes[:rank])))
            return [Part(*self.draw(start + a, b - a), range(a, b)) for a, b in itertools.pairwise(firsts)]
        indices, seeds = self.draw(start, count)
        deal = self.by_length(self.lengths(indices, seeds), pads(self.task))
        return [Part([indices[i] for i in places], [seeds[i] for i in places], places) for places in deal[rank]]

    def lengths(self, indices: Sequence[int], seeds: Sequence[int]) -> list[int]:
        task: Any = self.task
        fetched = fetch(self.samples, indices, seeds)
        seed_generators(seeds[0])
        return [_whole(task.length(sample), "length", "the sample's tokens") for sample in fetched]

    def draw(self, start: int, count: int) -> order.Draws:
        """The indices and seeds of those samples of the run. One that has parts is there once for each."""
        indices, seeds = self._draw_samples(start, count)
        if getattr(self.task, "has_parts", False) is not True:
            return indices, seeds
        return parts.expanded(fetch(self.samples, indices, seeds), indices, seeds)

    def _draw_samples(self, start: int, count: int) -> order.Draws:
        if isinstance(self.samples, Mix | Window):
            return self.samples.draw(self.seed, self.shuffle, start, count)
        return order.draw(self.seed, len(self.samples), self.shuffle, start, count)

    def _collate(self, indices: list[int], seeds: list[int], places: Sequence[int] = ()) -> MicroBatch:
        fetched = fetch(self.samples, indices, seeds)
        # A task that draws from the global generators then gets the same numbers in any loader process.
        seed_generators(seeds[0])
        batch = self.task.collate(fetched, seeds)
        if batch is None:  # It would pass for an empty micro-batch.
            raise InputError("The task's collate returned None. Return the batch: a dict of tensors.")
        terms = _whole(self.task.count(batch), "count", "the number of loss terms")
        tokens = int(self.task.tokens(batch)) if has_method(self.task, "tokens") else 0
        return MicroBatch(batch, terms, tuple(indices), tokens=tokens, seeds=tuple(seeds), places=tuple(places))

    def stream(self, position: int = 0) -> Iterator[list[MicroBatch]]:
        """The micro-batches of each update without end, after the first `position` samples."""
        if isinstance(self.samples, Stream):
            return self._read_through(self.samples, position)
        return self._load((start, self.batch_size) for start in itertools.count(position, self.batch_size))

    def _read_through(self, stream: Stream, position: int) -> Iterator[list[MicroBatch]]:
        """Reads a stream here, and leaves collating to the workers. A fault waits for the update that it is in."""
        size, faults = self.batch_size, []

        def spans() -> Iterator[Span]:
            try:
                for start in itertools.count(position, size):
                    own = [self.draw(start, size)] if self.by_length else self.share(start, size, self.rank)
                    wanted = [index for indices, *_ in own for index in indices]
                    window = stream.take(start, size, wanted)
                    yield start, size, window.pickled() if self.workers else window
            except BadSample as error:
                faults.append(error)

        for start, micro_batches in zip(itertools.count(position, size), self._load(spans())):
            stream.forget(start)
            yield micro_batches
        raise faults[0]

    def once(self, most: int | None = None) -> Iterator[list[MicroBatch]]:
        """The micro-batches of one pass over the samples, or over the first `most`."""
        length, size = min(len(self.samples), most or len(self.samples)), self.batch_size
        return self._load((start, min(size, length - start)) for start in range(0, length, size))

    def _load(self, spans: Iterable[Span]) -> Iterator[list[MicroBatch]]:
        loader: DataLoader[list[MicroBatch]] = DataLoader(
            self,
            batch_size=None,
            sampler=spans,
            collate_fn=list,
            num_workers=self.workers,
            pin_memory=self.pin,
            worker_init_fn=partial(signals.set_up_worker, os.getpid()),
        )
        with signals.held():  # A signal to the whole job must not kill the workers that feed its last update.
            return iter(loader)
