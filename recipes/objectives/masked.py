"""Predicting masked tokens of plain text. The masks are a pure function of each sequence and its seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gacc.launcher.task import Batch
from gacc.recipes.backbones.spec import Workload
from gacc.recipes.objectives.batches import Ids, as_tensor
from gacc.recipes.objectives.objective import Context
from gacc.recipes.objectives.tokens import TokenObjective

PREDICTED_SHARE = 0.15


class Masked(TokenObjective):
    """A sample is `seq_len` ids, from [CLS] to [SEP]. There is no next-sentence loss."""

    style = "masked"
    accuracy_name = "masked_accuracy"

    def collate(self, samples: list[Any], seeds: list[int], context: Context) -> Batch:
        tokenizer = context.corpus.tokenizer
        assert tokenizer.mask_id is not None
        return mask(np.stack(samples), seeds, tokenizer.mask_id, tokenizer.ordinary_ids)

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        sequences = np.zeros((samples, context.corpus.data.seq_len), np.int64)
        return mask(sequences, range(samples), mask_id=0, ordinary_ids=np.zeros(1, np.int64))

    def workload(self, context: Context) -> Workload:
        length = context.corpus.data.seq_len
        return Workload(length, predicted_count(length) / length)


def predicted_count(seq_len: int) -> int:
    """The tokens that are predicted in each sequence. It is the same for all, so that shapes never change."""
    return max(1, round(PREDICTED_SHARE * (seq_len - 2)))


def mask(sequences: Ids, seeds: Sequence[int], mask_id: int, ordinary_ids: Ids) -> Batch:
    """Picks 15% of the tokens between [CLS] and [SEP], and at least one.

    Of those, 80% become `mask_id`, 10% become a random one of `ordinary_ids`, and 10% stay.
    """
    tokens = sequences.astype(np.int64)
    inner = tokens.shape[1] - 2
    count = predicted_count(tokens.shape[1])
    ranking, action, replacement = np.split(_draws(seeds, inner + 2 * count), [inner, inner + count], axis=1)
    chosen = np.argpartition(ranking, count - 1, axis=1)[:, :count]
    indices = 1 + np.sort(chosen, axis=1)
    labels = np.take_along_axis(tokens, indices, axis=1)
    tenth = action % 10
    random_ids = ordinary_ids[replacement % len(ordinary_ids)]
    shown = np.select([tenth < 8, tenth == 8], [np.full_like(labels, mask_id), random_ids], default=labels)
    np.put_along_axis(tokens, indices, shown, axis=1)
    return {"tokens": as_tensor(tokens), "predict_indices": as_tensor(indices), "labels": as_tensor(labels)}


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
