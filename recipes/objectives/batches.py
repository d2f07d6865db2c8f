"""Collates rows of token ids into a batch for each objective: masked, causal, labelled or on chosen tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gacc.launcher.task import Batch
from gacc.recipes.objectives.masking import mask

Ids = NDArray[np.integer]

IGNORED = -100
"""The label of a token that predicts nothing."""
PAD_TO = 8
"""Padded lengths are multiples of this, which suits tensor cores and keeps the shapes few."""


def masked(rows: Sequence[Ids], seeds: Sequence[int], mask_id: int, ordinary: Ids) -> Batch:
    drawn = mask(np.stack(rows), seeds, mask_id, ordinary)
    return {name: torch.from_numpy(array) for name, array in drawn._asdict().items()}


def causal(rows: Sequence[Ids]) -> Batch:
    """A batch in which each token's label is the token after it."""
    ids = np.stack(rows)
    return {
        "tokens": torch.from_numpy(ids[:, :-1].astype(np.int64)),
        "labels": torch.from_numpy(ids[:, 1:].astype(np.int64)),
    }


def documents(rows: Sequence[Ids], opening: int | None, closing: int | None) -> Batch:
    """A causal batch as one packed row, in which each document's part of a row is a sequence of its own.

    A document starts at `opening` or after `closing`. No token predicts the next document's first.
    """
    ids = np.stack(rows)
    opens, follows_the_end = ids[:, 1:] == opening, ids[:, :-1] == closing
    # One token for both jobs stands twice between documents, or once. Either way the last of them opens the next.
    starts_next = (
        opens & (np.c_[ids[:, 2:], np.full(len(ids), -1)] != opening) if opening == closing else opens | follows_the_end
    )
    is_first = np.c_[np.ones(len(ids), bool), starts_next[:, :-1]]
    lengths = np.diff(np.flatnonzero(is_first), append=is_first.size).tolist()
    labels = np.where(starts_next, IGNORED, ids[:, 1:].astype(np.int64)).reshape(1, -1)
    return _packed(ids[:, :-1].reshape(-1), lengths) | {"labels": torch.from_numpy(labels)}


def _packed(tokens: Ids, lengths: list[int]) -> Batch:
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    places = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    arrays = {"tokens": tokens.astype(np.int64)[None], "position_ids": places[None], "cu_seqlens": starts}
    batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    batch["lengths"] = lengths  # They stay on the host, which then need not wait for a device to read them.
    return batch


def ragged(rows: Sequence[Ids], wanted: Sequence[NDArray[np.integer]], pack: bool) -> Batch:
    """Rows of any lengths for a causal model, which is to give logits at each one's `wanted` places.

    They are packed into one row, or else padded at their ends, where no earlier token sees it.
    """
    lengths = [len(row) for row in rows]
    if pack:
        batch, starts = _packed(np.concatenate(rows), lengths), np.cumsum([0, *lengths])
    else:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        tokens, starts = np.zeros(real.shape, np.int64), np.arange(len(rows)) * max(lengths)
        tokens[real] = np.concatenate(rows)
        batch = {"tokens": torch.from_numpy(tokens), "mask": torch.from_numpy(real)}
    positions = np.concatenate([own + start for own, start in zip(wanted, starts, strict=False)], dtype=np.int64)
    return batch | {"positions": torch.from_numpy(positions)}


def labelled(rows: Sequence[Ids], types: Sequence[Ids] | None, pad_id: int, seq_len: int) -> Batch:
    """A classifier's inputs: rows padded at their ends, with the token types of pairs if there are any."""
    lengths = np.array([len(ids) for ids in rows])
    width = min(-(-int(lengths.max()) // PAD_TO) * PAD_TO, seq_len)
    real = np.arange(width) < lengths[:, None]

    def padded(values: Sequence[Ids], filler: int) -> torch.Tensor:
        table = np.full(real.shape, filler, np.int64)
        table[real] = np.concatenate(values)
        return torch.from_numpy(table)

    return {
        "tokens": padded(rows, pad_id),
        "mask": torch.from_numpy(real),
        "positions": torch.zeros(len(rows), 1, dtype=torch.int64),
        **({} if types is None else {"types": padded(types, 0)}),
    }
