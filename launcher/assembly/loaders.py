"""Building a rank's loader."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from gacc.launcher.config.schema import Config
from gacc.launcher.data.fetching import copied, fetch
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.data.parts import flattened
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError
from gacc.launcher.strategies.accumulation import Accumulation, EvenSplit, checked_deal, checked_split, deals
from gacc.launcher.task import Batch, Task
from gacc.launcher.task.abilities import HasLengths, supports, traits
from gacc.launcher.task.calls import required_arguments


def deals_by_length(config: Config, task: Task, accumulation: Accumulation) -> bool:
    """Whether the task has `length(sample)`, and the strategy deals by it. `accumulation.micro_tokens` needs both."""
    has_lengths = supports(task, HasLengths) and required_arguments(task.length) == 1
    if has_lengths and deals(accumulation):
        return True
    if config.accumulation.micro_tokens and not _limits_tokens_itself(accumulation):
        lack = f"{config.accumulation.target} has no `deal`" if has_lengths else "the task has no `length(sample)`"
        raise InputError(f"accumulation.micro_tokens is set, and {lack}. Set it to null, and use its micro_batch.")
    return False


def _limits_tokens_itself(accumulation: Accumulation) -> bool:
    """Whether a user's own strategy takes `micro_tokens`, and so gives it a meaning of its own."""
    takes_the_key = "micro_tokens" in inspect.signature(type(accumulation)).parameters
    return takes_the_key and not isinstance(accumulation, EvenSplit)


def example_batch(task: Task, samples: Any, count: int) -> Batch:
    """Collates copies of the first `count` samples, over again if there are fewer."""
    indices = list(range(count))
    if not isinstance(samples, Stream):
        indices = [index % len(samples) for index in indices]
    fetched = flattened(fetch(samples, indices, range(count)))[:count]
    return task.collate([copied(sample) for sample in fetched], list(range(count)))


def make_loader(
    config: Config, task: Task, samples: Sequence[Any], accumulation: Accumulation, size: int, rank: int, ranks: int
) -> BatchLoader:
    """The training loader of one of `ranks` data-parallel ranks, for updates of `size` samples."""
    if traits(task).takes_previous and size < 2:
        raise InputError("batch.size must be at least 2, since the objective compares each sample with another one.")
    by_length = None
    if deals_by_length(config, task, accumulation):
        by_length = partial(checked_deal, accumulation, ranks=ranks)
    return BatchLoader(
        task,
        samples,
        size,
        partial(checked_split, accumulation, ranks=ranks),
        config.seed,
        config.data.shuffle,
        rank,
        fill=False,
        workers=config.data.workers,
        by_length=by_length,
    )
