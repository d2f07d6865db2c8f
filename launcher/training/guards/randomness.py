"""Finding the part of a task that draws random numbers beyond the seeds that it is given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gacc.launcher.data.fetching import copied, fetch, seed_generators
from gacc.launcher.task import Task

COUPLED = "so the run changes with the micro-batch size and the number of ranks"


def unseeded(task: Task, samples: Sequence[Any], draws: Sequence[tuple[int, int]]) -> str | None:
    """A message if a batch depends on chance beyond its samples' seeds. `draws` are each one's index and seed."""

    def batch(collating: int) -> list[Tensor]:
        indices, seeds = zip(*draws, strict=True)
        fetched = copied(fetch(samples, indices, seeds))
        seed_generators(collating)
        leaves = tree_leaves(task.collate(fetched, list(seeds)))
        return [leaf.to_dense().nan_to_num() for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]

    def same(one: list[Tensor], other: list[Tensor]) -> bool:
        return all(map(torch.equal, one, other))

    if same(first := batch(0), batch(1)):
        return None
    is_repeatable = same(first, batch(0))
    culprit = "`collate` is random beyond its `seeds`"
    culprit = culprit if is_repeatable else "dataset or `collate` draws from a generator of its own"
    fix = "Draw from the global generators in `__getitem__`, or in `collate` from one that is seeded with seeds[i]."
    return f"The task's {culprit}, {COUPLED}. {fix}"
