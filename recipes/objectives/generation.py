"""Greedy continuations of a few prompts at once.

Each step runs the whole rows again and keeps no cache, so it needs nothing of a model but its forward.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from gacc.launcher.task import Batch
from gacc.recipes.objectives import batches

ROWS = 8
"""The most prompts that are continued at once."""

Predict = Callable[[Batch], list[int]]
"""From a batch to the likeliest token after each of its `positions`."""


def continued(
    prompts: Sequence[list[int]], most: int, ends: Collection[int], context: int, predict: Predict
) -> list[list[int]]:
    """At most `most` new ids for each prompt, up to one of `ends`. The model sees a row's last `context` ids."""
    new: list[list[int]] = [[] for _ in prompts]
    for first in range(0, len(prompts), ROWS):
        going = list(range(first, min(first + ROWS, len(prompts))))
        while going and len(new[going[0]]) < most:
            rows = [np.array((prompts[index] + new[index])[-context:]) for index in going]
            tokens = predict(batches.ragged(rows, [np.array([len(row) - 1]) for row in rows], pack=False))
            unended = [(index, token) for index, token in zip(going, tokens, strict=True) if token not in ends]
            for index, token in unended:
                new[index].append(token)
            going = [index for index, _ in unended]
    return new
