"""Laying sequences of any lengths out as a batch: packed into one row, or padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gacc.launcher.task import Batch
from gacc.recipes.backbones.packing import places_in_row

Ids = NDArray[np.integer]


def as_tensor(ids: Ids) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.int64))


def packed(tokens: Ids, lengths: list[int], shared: list[int] | None = None) -> Batch:
    """One row of `tokens`, which holds sequences of those lengths. `Packing` explains `shared`."""
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    positions = np.arange(starts[-1]) - np.repeat(starts[:-1] - np.array(shared or 0), lengths)
    batch: dict[str, Any] = {
        "tokens": as_tensor(tokens[None]),
        "position_ids": torch.from_numpy(positions[None]),
        "cu_seqlens": torch.from_numpy(starts),
        "lengths": lengths,  # They stay on the host, which then need not wait for a device to read them.
    }
    if shared is not None:
        batch["shared_lengths"] = shared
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


def sharing(rows: Sequence[Ids], predicted: Sequence[Ids], shared: list[int]) -> Batch:
    """Like `ragged` with `pack`, but the first `shared` tokens of each row are those of an earlier one."""
    own = [row[count:] for row, count in zip(rows, shared, strict=True)]
    lengths = [len(row) for row in own]
    places = places_in_row(lengths, shared)
    indices = np.concatenate([in_row[wanted] for in_row, wanted in zip(places, predicted, strict=True)])
    return packed(np.concatenate(own), lengths, shared) | {"predict_indices": as_tensor(indices)}


def fitting(samples: int, tokens: int | None, each: int) -> int:
    """How many samples of `each` tokens a micro-batch holds, of that many. It takes one however long that is."""
    return samples if tokens is None else min(samples, max(tokens // each, 1))
