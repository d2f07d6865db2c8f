"""Predicting the next token of plain text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gacc.launcher.task import Batch
from gacc.ops.projected_loss import IGNORED
from gacc.recipes.objectives.batches import Ids, as_tensor, packed
from gacc.recipes.objectives.objective import Context
from gacc.recipes.objectives.tokens import TokenObjective


class Causal(TokenObjective):
    """A sample is `seq_len` + 1 ids, and each token's label is the token after it."""

    style = "causal"

    def collate(self, samples: list[Any], seeds: list[int], context: Context) -> Batch:
        if context.corpus.data.mask_documents:
            return documents(samples, *context.corpus.document_marks())
        return shifted(samples)

    def outline(self, samples: int, tokens: int | None, context: Context) -> Batch:
        data = context.corpus.data
        rows = [np.zeros(data.seq_len + 1, np.int64)] * samples
        return documents(rows, opening=None, closing=1) if data.mask_documents else shifted(rows)

    def packed_lengths(self, batch: Batch, context: Context) -> Sequence[int] | None:
        if "lengths" not in batch:
            return None
        length = context.corpus.data.seq_len  # A sample may hold several documents.
        return [length] * (batch["tokens"].numel() // length)


def shifted(rows: Sequence[Ids]) -> Batch:
    ids = np.stack(rows)
    return {"tokens": as_tensor(ids[:, :-1]), "labels": as_tensor(ids[:, 1:])}


def documents(rows: Sequence[Ids], opening: int | None, closing: int | None) -> Batch:
    """One packed row, in which each document's part of a sample is a sequence of its own.

    A document starts at `opening` or after `closing`. No token predicts the next document's first.
    """
    ids = np.stack(rows)
    inputs = ids[:, :-1]
    labels = ids[:, 1:].astype(np.int64)
    if opening == closing:
        # One token for both jobs stands twice between documents, or once. Either way the last of them opens the next.
        after_labels = np.c_[ids[:, 2:], np.full(len(ids), -1)]
        is_last = (labels == opening) & (after_labels != opening)
    else:
        is_last = (labels == opening) | (inputs == closing)
    is_first = np.c_[np.ones(len(ids), bool), is_last[:, :-1]]
    lengths = np.diff(np.flatnonzero(is_first), append=is_first.size).tolist()
    labels[is_last] = IGNORED
    return packed(inputs.reshape(-1), lengths) | {"labels": as_tensor(labels.reshape(1, -1))}
