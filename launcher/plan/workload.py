"""The micro-batches that a plan is for: the fullest one, and how many an update has."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from gacc.launcher.assembly.instantiate import size_of
from gacc.launcher.assembly.loaders import example_batch, make_loader
from gacc.launcher.assembly.sizes import Batching
from gacc.launcher.config.schema import Config
from gacc.launcher.data.fetching import fetch
from gacc.launcher.plan import outline
from gacc.launcher.strategies.accumulation import Accumulation
from gacc.launcher.task import Batch, has_method, pads

SAMPLES = 1 << 14
"""How many of the run's first samples are dealt, to find the fullest micro-batch."""


class Workload(NamedTuple):
    batching: Batching
    batch: Batch | None
    tokens_per_sample: float | None = None
    """The mean, where samples differ in length."""


def from_data(config: Config, task: Any, samples: Any, accumulation: Accumulation, batching: Batching) -> Workload:
    size = batching.size
    loader = make_loader(config, task, samples, accumulation, size, 0, batching.data_ranks)
    if loader.by_length is None:
        return Workload(batching, example_batch(task, samples, batching.largest_micro_batch))
    padded, starts = pads(task), range(0, min(size_of(samples) or size * (config.train.steps or 1), SAMPLES), size)
    fullest: tuple[int, list[int], list[int]] = 0, [], []
    steps = tokens = 0
    for start in starts:
        indices, seeds = loader.draw(start, size)
        lengths = loader.lengths(indices, seeds)
        deal = loader.by_length(lengths, padded)
        steps, tokens = steps + len(deal[0]), tokens + sum(lengths)
        for part in (part for row in deal for part in row if part):
            own = [lengths[place] for place in part]
            cost = max(own) * len(own) if padded else sum(own)
            fullest = max(fullest, (cost, [indices[place] for place in part], [seeds[place] for place in part]))
    batch = task.collate(fetch(samples, *fullest[1:]), fullest[2])
    dealt = replace(batching, micro_batches=round(steps / len(starts)), largest_micro_batch=len(fullest[1]))
    return Workload(dealt, batch, tokens / (len(starts) * size))


def from_outline(config: Config, task: Any, batching: Batching, batch: Batch | None) -> Workload:
    """Under `accumulation.micro_tokens`, takes every sample to be as long as the one of `outline(1)`."""
    limit = config.accumulation.micro_tokens
    if limit is None or batch is None or not has_method(task, "tokens"):
        return Workload(batching, batch)
    length = max(int(task.tokens(outline.build(task, config, 1)[1])), 1)
    largest = min(batching.largest_micro_batch, max(limit // length, 1))
    steps = max(batching.micro_batches, math.ceil(math.ceil(batching.size / batching.data_ranks) / largest))
    return Workload(replace(batching, micro_batches=steps, largest_micro_batch=largest), batch, length)
