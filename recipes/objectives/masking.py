"""Dynamic masking: a pure function of each sequence and its seed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PREDICTED_SHARE = 0.15


class Masked(NamedTuple):
    tokens: NDArray[np.int64]
    """[batch, length]: the model's input."""
    positions: NDArray[np.int64]
    """[batch, k]: where to predict. Every sequence has the same k, so shapes never change."""
    labels: NDArray[np.int64]
    """[batch, k]: the tokens that stood there."""


def predicted(seq_len: int) -> int:
    return max(1, round(PREDICTED_SHARE * (seq_len - 2)))


def mask(sequences: NDArray[np.integer], seeds: Sequence[int], mask_id: int, ordinary: NDArray[np.integer]) -> Masked:
    """Picks 15% of the tokens between [CLS] and [SEP], and at least one.

    Of those, 80% become `mask_id`, 10% become a random id from `ordinary`, and 10% stay.
    """
    tokens = sequences.astype(np.int64)
    inner = tokens.shape[1] - 2
    count = predicted(tokens.shape[1])
    order, action, random = np.split(_draws(seeds, inner + 2 * count), [inner, inner + count], axis=1)
    positions = 1 + np.sort(np.argpartition(order, count - 1, axis=1)[:, :count], axis=1)
    labels = np.take_along_axis(tokens, positions, axis=1)
    tenth = action % 10
    shown = np.where(tenth < 8, mask_id, np.where(tenth == 8, ordinary[random % len(ordinary)], labels))
    np.put_along_axis(tokens, positions, shown, axis=1)
    return Masked(tokens, positions, labels)


def _draws(seeds: Sequence[int], count: int) -> NDArray[np.int64]:
    """`count` non-negative integers for each seed, from SplitMix64.

    Its outputs are a hash of a counter, so a whole batch is a few array operations; a numpy
    generator for each sample would cost more than the rest of masking.
    """
    starts = np.array([seed % 2**64 for seed in seeds], dtype=np.uint64)
    state = starts[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((state ^ (state >> np.uint64(31))) >> np.uint64(1), dtype=np.int64)
