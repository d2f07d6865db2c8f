"""Collates rows of token ids into a batch for each objective: masked, causal, labelled or on chosen tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gacc.launcher.task import Batch
from gacc.recipes.common.masking import mask

Ids = NDArray[np.integer]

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


def ragged(rows: Sequence[Ids], wanted: Sequence[NDArray[np.integer]], pack: bool) -> Batch:
    """Rows of any lengths for a causal model, which is to give logits at each one's `wanted` places.

    They are packed into one row, or else padded at their ends, where no earlier token sees it.
    """
    lengths = [len(row) for row in rows]
    batch: dict[str, Any]
    starts: Ids
    if pack:
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        places = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
        batch = {
            "tokens": np.concatenate(rows).astype(np.int64)[None],
            "position_ids": places[None],
            "cu_seqlens": starts,
        }
    else:
        real = np.arange(max(lengths)) < np.array(lengths)[:, None]
        batch, starts = {"tokens": np.zeros(real.shape, np.int64), "mask": real}, np.arange(len(rows)) * max(lengths)
        batch["tokens"][real] = np.concatenate(rows)
    batch["positions"] = np.concatenate(
        [own + start for own, start in zip(wanted, starts, strict=False)], dtype=np.int64
    )
    batch = {name: torch.from_numpy(array) for name, array in batch.items()}
    if pack:
        batch["lengths"] = lengths  # They stay on the host, which then need not wait for a device to read them.
    return batch


def labelled(pairs: Sequence[tuple[Ids, int]], pad_id: int, seq_len: int) -> Batch:
    lengths = np.array([len(ids) for ids, _ in pairs])
    width = min(-(-int(lengths.max()) // PAD_TO) * PAD_TO, seq_len)
    real = np.arange(width) < lengths[:, None]
    tokens = np.full(real.shape, pad_id, np.int64)
    tokens[real] = np.concatenate([ids for ids, _ in pairs])
    return {
        "tokens": torch.from_numpy(tokens),
        "mask": torch.from_numpy(real),
        "positions": torch.zeros(len(pairs), 1, dtype=torch.int64),
        "labels": torch.tensor([int(label) for _, label in pairs]),
    }
