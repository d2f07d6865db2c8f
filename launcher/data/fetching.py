"""Fetching samples, each under a seed of its own, so that random augmentation is the same in any process."""

import copy
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from gacc.launcher.data.mix import Mix
from gacc.launcher.data.parts import picked
from gacc.launcher.task import is_shipped

_FETCHING = 1 << 31
"""Added to a sample's seed, so that fetching it and collating it draw different numbers."""


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_for_fetching(seed: int) -> None:
    seed_generators(seed + _FETCHING)


def fetch(samples: Any, indices: Iterable[int], seeds: Iterable[int]) -> list[Any]:
    if _draws_nothing(samples):
        return [picked(samples[index], index) for index in indices]
    fetched = []
    for index, seed in zip(indices, seeds, strict=True):
        seed_for_fetching(seed)
        fetched.append(picked(samples[index], index))
    return fetched


def copied(sample: Any) -> Any:
    """A sample for a `collate` that may change it. `deepcopy` would copy all the storage that a tensor is a view of."""
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf), sample)


def _draws_nothing(samples: Any) -> bool:
    """Whether indexing runs none of a user's code, and so is spared the seeding, which may take longer than it."""
    if isinstance(samples, Mix):
        return all(_draws_nothing(source.samples) for source in samples.sources.values())
    return type(samples) in (list, tuple, range, torch.Tensor, np.ndarray) or is_shipped(samples)
