"""Finding the part of a task that draws random numbers beyond the seeds that it is given."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gacc.launcher.data.fetching import copied, fetch, seed_generators
from gacc.launcher.task import Task
from gacc.ops.torch_private import tree_leaves

COUPLED = "so the run changes with the micro-batch size and the number of ranks"


def unseeded(task: Task, samples: Sequence[Any], draws: Sequence[tuple[int, int]]) -> str | None:
    """A message if a batch depends on chance beyond its samples' seeds. `draws` are each one's index and seed."""

    indices, seeds = zip(*draws, strict=True)

    def collate(global_seed: int) -> list[Tensor]:
        fetched = copied(fetch(samples, indices, seeds))
        seed_generators(global_seed)
        leaves = tree_leaves(task.collate(fetched, list(seeds)))
        return [leaf.to_dense().nan_to_num() for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]

    first = collate(global_seed=0)
    if _are_equal(first, collate(global_seed=1)):
        return None
    if _are_equal(first, collate(global_seed=0)):
        culprit = "`collate` is random beyond its `seeds`"
    else:
        culprit = "dataset or `collate` draws from a generator of its own"
    fix = "Draw from the global generators in `__getitem__`, or in `collate` from one that is seeded with seeds[i]."
    return f"The task's {culprit}, {COUPLED}. {fix}"


def _are_equal(one: Sequence[Tensor], other: Sequence[Tensor]) -> bool:
    return all(map(torch.equal, one, other))
