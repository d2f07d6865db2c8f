"""Laying sequences of any lengths out as a batch: packed into one row, or padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gacc.launcher.task import Batch

Ids = NDArray[np.integer]


def as_tensor(ids: Ids) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.int64))


def packed(tokens: Ids, lengths: list[int]) -> Batch:
    """One row of `tokens`, which holds sequences of those lengths."""
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
    batch: dict[str, Any] = {
        "tokens": as_tensor(tokens[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "cu_seqlens": torch.from_numpy(starts),
        "lengths": lengths,  # They stay on the host, which then need not wait for a device to read them.
    }
    return batch


def padded(rows: Sequence[Ids], width: int, filler: int) -> Batch:
    """The rows as a table of that width, with `filler` at their ends."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(width) < lengths[:, None]
    tokens = np.full(mask.shape, filler, np.int64)
    tokens[mask] = np.concatenate(rows)
    return {"tokens": torch.from_numpy(tokens), "mask": torch.from_numpy(mask)}


def ragged(rows: Sequence[Ids], predicted: Sequence[Ids], pack: bool) -> Batch:
    """Rows for a causal model, which is to give logits at each one's `predicted` indices.

    They are packed into one row, or else padded at their ends, where no earlier token sees it.
    """
    lengths = [len(row) for row in rows]
    if pack:
        batch = packed(np.concatenate(rows), lengths)
        starts = np.cumsum([0, *lengths[:-1]])
    else:
        batch = padded(rows, max(lengths), filler=0)
        starts = np.arange(len(rows)) * max(lengths)
    indices = np.concatenate([own + start for own, start in zip(predicted, starts, strict=True)])
    return batch | {"predict_indices": as_tensor(indices)}
