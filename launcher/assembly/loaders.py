"""Building a rank's loader."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from gacc.launcher.checkpoint.manifest import Manifest
from gacc.launcher.checkpoint.progress import Progress
from gacc.launcher.config.schema import Config
from gacc.launcher.data.fetching import fetch
from gacc.launcher.data.loader import BatchLoader
from gacc.launcher.data.mix import Mix
from gacc.launcher.data.parts import flattened
from gacc.launcher.data.stream import Stream
from gacc.launcher.errors import InputError
from gacc.launcher.strategies.accumulation import Accumulation, EvenSplit, checked_deal, checked_split, deals
from gacc.launcher.task import Batch, has_method


def deals_by_length(config: Config, task: Any, accumulation: Accumulation) -> bool:
    """Whether the task has `length(sample)`, and the strategy deals by it. `accumulation.micro_tokens` needs both."""
    takes = inspect.signature(task.length).parameters.values() if has_method(task, "length") else ()
    measures = sum(each.default is each.empty for each in takes) == 1
    takes_the_key = "micro_tokens" in inspect.signature(type(accumulation)).parameters
    reads_it_itself = takes_the_key and not isinstance(accumulation, EvenSplit)
    if config.accumulation.micro_tokens and not reads_it_itself and not (measures and deals(accumulation)):
        lack = f"{config.accumulation.target} has no `deal`" if measures else "the task has no `length(sample)`"
        raise InputError(f"accumulation.micro_tokens is set, and {lack}. Set it to null, and use its micro_batch.")
    return measures and deals(accumulation)


def place_samples(samples: Sequence[Any], saved: Manifest | None, steps: int, size: int) -> dict[str, str]:
    """Puts a mix's sources where `saved` left them. Returns the plan's lines for a run of `steps` updates of `size`."""
    if isinstance(samples, Stream):
        resume = "uses its state_dict" if samples.is_stateful else "reads it again from the start"
        return {"stream": f"every rank reads all of it, in its own order whatever data.shuffle is; a resume {resume}"}
    if not isinstance(samples, Mix):
        return {}
    progress = Progress() if saved is None else saved.progress
    if saved is not None:
        samples.go_on(saved.states.get("mix"), saved.data.get("fingerprint", ""), progress.position)
    return samples.describe(progress.position + max(steps - progress.step, 0) * size)


def data_facts(samples: Any, held_out: Sequence[Any] | None) -> dict[str, Any]:
    """What must be the same on every rank."""
    facts = {"the number of eval samples": 0 if held_out is None else len(held_out)}
    if isinstance(samples, Stream):
        return {"the first sample of the stream, which gacc itself divides,": samples.first.digest} | facts
    return {"the number of training samples": len(samples)} | facts


def example_batch(task: Any, samples: Any, count: int) -> Batch:
    """Collates the first `count` samples, over again if there are fewer."""
    indices = [index if isinstance(samples, Stream) else index % len(samples) for index in range(count)]
    fetched = flattened(fetch(samples, indices, range(count)))[:count]
    batch: Batch = task.collate(fetched, list(range(count)))
    return batch


def make_loader(
    config: Config, task: Any, samples: Sequence[Any], accumulation: Accumulation, size: int, rank: int, ranks: int
) -> BatchLoader:
    """The training loader of one of `ranks` data-parallel ranks."""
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
        by_length=partial(checked_deal, accumulation, ranks=ranks)
        if deals_by_length(config, task, accumulation)
        else None,
    )
