"""A sample that is several sequences, which may go to different micro-batches and ranks.

The loss is a sum over them, so where each one runs changes nothing. A micro-batch then stays within its limits however
many sequences a sample has.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from gacc.launcher.data import order


class Parts(tuple[Any, ...]):
    """A sample's sequences. A task whose data has such samples sets `has_parts = True`, and collates sequences."""


class PartIndex(int):
    """A sample's index that also says which of its parts is meant."""

    number: int


def expanded(samples: Sequence[Any], indices: Sequence[int], seeds: Sequence[int]) -> order.Draws:
    """The indices and seeds of `flattened(samples)`, from those of `samples`."""
    all_indices = []
    all_seeds = []
    for sample, index, seed in zip(samples, indices, seeds, strict=True):
        if not isinstance(sample, Parts):
            all_indices.append(index)
            all_seeds.append(seed)
            continue
        for number in range(len(sample)):
            part = PartIndex(index)
            part.number = number
            all_indices.append(part)
            all_seeds.append(order.seed_of(seed, number))
    return all_indices, all_seeds


def picked(sample: Any, index: int) -> Any:
    """The sample, or the part of it that `index` stands for."""
    return sample[index.number] if type(index) is PartIndex else sample


def flattened(samples: Iterable[Any]) -> list[Any]:
    """The samples, with each one that has parts replaced by those."""
    sequences: list[Any] = []
    for sample in samples:
        if isinstance(sample, Parts):
            sequences.extend(sample)
        else:
            sequences.append(sample)
    return sequences
