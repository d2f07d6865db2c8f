"""Fetching samples, each under a seed of its own, so that random augmentation is the same in any process."""

import copy
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gacc.launcher.data.chained import Chained
from gacc.launcher.data.parts import picked
from gacc.launcher.data.previous import LinkedIndex, WithPrevious
from gacc.ops.torch_private import tree_map

_FETCHING = 1 << 31
"""Added to a sample's seed, so that fetching it and collating it draw different numbers."""
_PLAIN_SEQUENCES = (list, tuple, range, torch.Tensor, np.ndarray)


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def seed_for_fetching(seed: int) -> None:
    seed_generators(seed + _FETCHING)


def fetch(samples: Any, indices: Iterable[int], seeds: Iterable[int]) -> list[Any]:
    """The samples with those indices. The global generators are seeded before each, unless the data draws nothing."""
    if draws_nothing(samples):
        return [_sample(samples, index) for index in indices]
    fetched = []
    for index, seed in zip(indices, seeds, strict=True):
        seed_for_fetching(seed)
        fetched.append(_sample(samples, index))
    return fetched


def _sample(samples: Any, index: int) -> Any:
    if type(index) is LinkedIndex:
        return WithPrevious(samples[int(index)], samples[index.previous])
    return picked(samples[index], index)


def copied(sample: Any) -> Any:
    """A sample for a `collate` that may change it. `deepcopy` would copy all the storage that a tensor is a view of."""
    return tree_map(_copied_leaf, sample)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.clone()
    try:
        return copy.copy(leaf)
    except TypeError:  # A memoryview or an open file has no copy.
        return leaf


def draws_nothing(samples: Any) -> bool:
    """Whether indexing a data set draws no random numbers. Seeding can take longer than indexing, so it is skipped.

    A data set says so with the attribute `draws_nothing = True`.
    """
    if type(samples) in _PLAIN_SEQUENCES or getattr(samples, "draws_nothing", False) is True:
        return True
    return isinstance(samples, Chained) and all(draws_nothing(sequence) for sequence in samples.sequences)
