"""The micro-batches that a plan is for: the fullest one, and how many an update has."""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from gacc.launcher.assembly.loaders import example_batch, make_loader
from gacc.launcher.assembly.samples import size_of
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.config.schema import Config
from gacc.launcher.data.fetching import fetch
from gacc.launcher.strategies.accumulation import Accumulation
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import CountsTokens, pads, supports

SAMPLES = 1 << 14
"""How many of the run's first samples are dealt, to find the fullest micro-batch."""


class Workload(NamedTuple):
    batching: Batching
    batch: Batch | None
    tokens_per_sample: float | None = None
    """The mean, where samples differ in length."""
    longest: int = 0
    """The tokens of the longest sample, where that is known."""


class _MicroBatch(NamedTuple):
    tokens: int
    """With any padding."""
    indices: list[int]
    seeds: list[int]


def from_data(config: Config, task: Task, samples: Any, accumulation: Accumulation, batching: Batching) -> Workload:
    """Deals the run's first updates as the run would, if samples are dealt by length."""
    size = batching.size
    loader = make_loader(config, task, samples, accumulation, size, 0, batching.data_ranks)
    if loader.by_length is None:
        return Workload(batching, example_batch(task, samples, batching.largest_micro_batch))
    available = size_of(samples)
    if available is None:
        available = size * (config.train.steps or 1)
    starts = range(0, min(available, SAMPLES), size)
    is_padded = pads(task)
    fullest = _MicroBatch(0, [], [])
    micro_batches = 0
    tokens = 0
    longest = 0
    for start in starts:
        indices, seeds = loader.draw(start, size)
        lengths = loader.lengths(indices, seeds)
        deal = loader.by_length(lengths, is_padded)
        micro_batches += len(deal[0])
        tokens += sum(lengths)
        longest = max(longest, *lengths)
        for places in filter(None, itertools.chain.from_iterable(deal)):
            own_lengths = [lengths[place] for place in places]
            cost = max(own_lengths) * len(places) if is_padded else sum(own_lengths)
            own = _MicroBatch(cost, [indices[place] for place in places], [seeds[place] for place in places])
            fullest = max(fullest, own)
    batch = task.collate(fetch(samples, fullest.indices, fullest.seeds), fullest.seeds)
    dealt = replace(
        batching, micro_batches=round(micro_batches / len(starts)), largest_micro_batch=len(fullest.indices)
    )
    return Workload(dealt, batch, tokens / (len(starts) * size), longest)


def from_outline(config: Config, task: Task, batching: Batching, outlined: Callable[[int], Batch | None]) -> Workload:
    """`outlined` gives the task's made-up batch of that many samples.

    Under `accumulation.micro_tokens`, every sample is taken to be as long as the one of `outline(1)`.
    """
    batch = outlined(batching.largest_micro_batch)
    limit = config.accumulation.micro_tokens
    if limit is None or batch is None or not supports(task, CountsTokens):
        return Workload(batching, batch)
    one_sample = outlined(1)
    assert one_sample is not None
    length = max(int(task.tokens(one_sample)), 1)
    largest = min(batching.largest_micro_batch, max(limit // length, 1))
    samples_of_a_rank = math.ceil(batching.size / batching.data_ranks)
    micro_batches = max(batching.micro_batches, math.ceil(samples_of_a_rank / largest))
    return Workload(replace(batching, micro_batches=micro_batches, largest_micro_batch=largest), batch, length, length)


def sample_tokens(task: object, work: Workload) -> float | None:
    """A sample's usual length, if the task can tell."""
    if work.tokens_per_sample or work.batch is None or not supports(task, CountsTokens):
        return work.tokens_per_sample
    with contextlib.suppress(Exception):  # It may read values, which an outline's batch need not have.
        return int(task.tokens(work.batch)) / work.batching.largest_micro_batch
    return None
