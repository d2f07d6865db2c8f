"""Greedy continuations of a few prompts at once.

Each step runs the whole rows again and keeps no cache, so it needs nothing of a model but its forward.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from gacc.launcher.task import Batch
from gacc.recipes.objectives import batches
from gacc.recipes.objectives.objective import Context

ROWS = 8
"""The most prompts that are continued at once."""

Predict = Callable[[Batch], list[int]]
"""From a batch to the likeliest token after each of its `predict_indices`."""


def texts(context: Context, prompts: Sequence[str], most: int, ends: Collection[int], predict: Predict) -> list[str]:
    """For each prompt, the text of at most `most` new tokens, up to one of `ends`."""
    corpus = context.corpus
    settings = context.backbone.text_settings()
    positions = settings.get("max_position_embeddings") or settings.get("n_positions") or 0
    window = max(positions, corpus.data.seq_len)
    rows = [corpus.prompt(text) for text in prompts]
    new = []
    for first in range(0, len(rows), ROWS):
        new += _continued(rows[first : first + ROWS], most, ends, window, predict)
    return [corpus.continuation(row, ids) for row, ids in zip(rows, new, strict=True)]


def _continued(
    prompts: Sequence[list[int]], most: int, ends: Collection[int], window: int, predict: Predict
) -> list[list[int]]:
    """The new ids for each prompt. The model sees a row's last `window` ids."""
    new: list[list[int]] = [[] for _ in prompts]
    unfinished = list(range(len(prompts)))
    for _ in range(most):
        rows = [np.array((prompts[index] + new[index])[-window:]) for index in unfinished]
        last_indices = [np.array([len(row) - 1]) for row in rows]
        tokens = predict(batches.ragged(rows, last_indices, pack=False))
        going_on = [(index, token) for index, token in zip(unfinished, tokens, strict=True) if token not in ends]
        if not going_on:
            break
        for index, token in going_on:
            new[index].append(token)
        unfinished = [index for index, _ in going_on]
    return new
