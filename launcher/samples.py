"""One rank's micro-batches for each update."""

import itertools
import operator
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from gacc.launcher import order
from gacc.launcher.cluster import signals
from gacc.launcher.errors import InputError
from gacc.launcher.strategies.accumulation import Accumulation
from gacc.launcher.task import Batch, Task, has_method


class MicroBatch(NamedTuple):
    batch: Batch | None = None
    """None if this rank has no samples here."""
    terms: int = 0
    indices: tuple[int, ...] = ()
    filler: bool = False
    """Another rank's sample, run at weight 0 so that this rank joins the collectives of a forward."""
    tokens: int = 0


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def split(accumulation: Accumulation, samples: int, ranks: int) -> list[list[int]]:
    """The strategy's split, with rows of one length and no step that is empty on every rank."""
    sizes = accumulation.split(samples, ranks)
    whole = all(isinstance(size, Integral) and size >= 0 for row in sizes for size in row)
    if len(sizes) != ranks or not whole or sum(map(sum, sizes)) != samples:
        raise InputError(
            f"accumulation._target_: split({samples}, {ranks}) must give {ranks} lists of whole numbers that add up "
            f"to {samples}, and gave {sizes}."
        )
    steps = [step for step in itertools.zip_longest(*sizes, fillvalue=0) if any(step)]
    return [[step[rank] for step in steps] for rank in range(ranks)]


@dataclass(eq=False)
class Feed(Dataset[list[MicroBatch]]):
    """`feed[start, count]` is this rank's share of those samples of the stream."""

    task: Task
    samples: Sequence[Any]
    accumulation: Accumulation
    seed: int
    shuffle: bool
    rank: int
    ranks: int
    fill: bool
    workers: int = 0
    pin: bool = False

    def __getitem__(self, span: tuple[int, int]) -> list[MicroBatch]:
        start, count = span
        sizes = split(self.accumulation, count, self.ranks)
        own = sizes[self.rank]
        indices, seeds = self._draw(start + sum(map(sum, sizes[: self.rank])), sum(own))
        micro_batches = []
        for size, end in zip(own, itertools.accumulate(own), strict=True):
            if size:
                micro_batches.append(self._collate(indices[end - size : end], seeds[end - size : end]))
            elif self.fill:
                micro_batches.append(MicroBatch(self._collate(*self._draw(start, 1)).batch, filler=True))
            else:
                micro_batches.append(MicroBatch())
        return micro_batches

    def _draw(self, start: int, count: int) -> tuple[list[int], list[int]]:
        return order.draw(self.seed, len(self.samples), self.shuffle, start, count)

    def _collate(self, indices: list[int], seeds: list[int]) -> MicroBatch:
        # A task that draws from the global generators then gets the same numbers in any loader process.
        seed_generators(seeds[0])
        batch = self.task.collate([self.samples[index] for index in indices], seeds)
        if batch is None:  # It would pass for an empty micro-batch.
            raise InputError("The task's collate returned None. Return the batch: a dict of tensors.")
        count = self.task.count(batch)
        try:
            terms = operator.index(count)
        except TypeError:
            terms = -1
        if terms < 0:
            raise InputError(f"The task's count returned {count!r}. Return the number of loss terms, as an int.")
        tokens = int(self.task.tokens(batch)) if has_method(self.task, "tokens") else 0
        return MicroBatch(batch, terms, tuple(indices), tokens=tokens)

    def stream(self, position: int, size: int) -> Iterator[list[MicroBatch]]:
        return self._load((start, size) for start in itertools.count(position, size))

    def once(self, size: int) -> Iterator[list[MicroBatch]]:
        length = len(self.samples)
        return self._load((start, min(size, length - start)) for start in range(0, length, size))

    def _load(self, spans: Iterable[tuple[int, int]]) -> Iterator[list[MicroBatch]]:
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
