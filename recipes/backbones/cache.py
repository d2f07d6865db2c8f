"""What a causal model keeps of the rows that it has read, so that each new token costs a forward of one token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.launcher.task import Batch
from gacc.ops.direct import compute_dtype
from gacc.ops.shard import upload
from gacc.recipes.backbones.attention import Visibility, attend

ROWS = 8
"""The most rows that are continued at once."""
_SPARE = 256
"""The fewest free places that a layer's table gets when it grows."""


class Cache(ABC):
    """It makes the batches, and travels in their field `cache`. Each rank has its own, which holds whole rows."""

    @abstractmethod
    def batch(self, rows: Sequence[list[int]]) -> Batch:
        """The batch that predicts the token after each row. After the first call, each row is one token longer."""


class KeysAndValues(Cache):
    """The cache of gacc's own models. Rows are padded at their ends, so a token's place in a table is its position."""

    def __init__(self) -> None:
        self._tables: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        """For each attention layer, its keys and values as [rows, heads, places, head_dim]."""
        self._lengths: list[int] = []
        self._is_first = True
        self._positions: Tensor | None = None
        self._masks: dict[int | None, Tensor] = {}
        """By window, the keys that each row's new token sees."""

    @classmethod
    def of(cls, batch: Batch) -> "KeysAndValues | None":
        return cast(KeysAndValues | None, batch.get("cache"))

    def batch(self, rows: Sequence[list[int]]) -> Batch:
        self._is_first = not self._lengths
        self._lengths = [len(row) for row in rows]
        self._positions = None
        self._masks = {}
        new = rows if self._is_first else [row[-1:] for row in rows]
        width = max(map(len, new))
        fields: dict[str, Any] = {
            "tokens": torch.tensor([row + [0] * (width - len(row)) for row in new]),
            "predict_indices": torch.tensor([index * width + len(row) - 1 for index, row in enumerate(new)]),
            "cache": self,
        }
        return fields

    def positions(self, device: torch.device) -> Tensor:
        """Those of the running batch: [length] at first, and then [rows, 1]."""
        if self._is_first:
            return torch.arange(max(self._lengths), device=device)
        if self._positions is None:
            self._positions = upload([length - 1 for length in self._lengths], torch.int64, device)[:, None]
        return self._positions

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None = None) -> Tensor:
        """Keeps the new keys and values, and attends to all. Tensors are [rows, length, heads, head_dim]."""
        if self._is_first:
            query, key, value = (x.to(compute_dtype(x)) for x in (query, key, value))
            self._tables[layer] = _with_room(key), _with_room(value)
            return attend(query, key, value, Visibility.of(query, None, window), 0.0)

        shortest = min(self._lengths)
        stop = max(self._lengths)
        keys, values = self._tables[layer]
        if stop > keys.size(2):
            keys, values = self._tables[layer] = _with_room(keys.transpose(1, 2)), _with_room(values.transpose(1, 2))
        start = 0 if window is None else max(shortest - window, 0)
        for table, new in (keys, key), (values, value):
            if shortest == stop:
                table.select(2, stop - 1).copy_(new.squeeze(1))
            else:
                places = self.positions(key.device)[:, None, :, None].expand(-1, new.size(2), 1, new.size(3))
                table.scatter_(2, places, new.transpose(1, 2).to(table.dtype))
        mask = self._mask(key.device, start, stop, window) if shortest < stop else None
        # The heads that share a key head become its queries, so no key is copied and any fused kernel applies.
        grouped = query.reshape(len(query), key.size(2), -1, query.size(3))
        seen = keys.narrow(2, start, stop - start), values.narrow(2, start, stop - start)
        return F.scaled_dot_product_attention(grouped, *seen, mask).reshape(query.shape)

    def _mask(self, device: torch.device, start: int, stop: int, window: int | None) -> Tensor:
        if window not in self._masks:
            behind = self.positions(device) - torch.arange(start, stop, device=device)
            self._masks[window] = ((behind >= 0) & (behind < (window or stop)))[:, None, None, :]
        return self._masks[window]


def _with_room(tokens: Tensor) -> Tensor:
    """A table for [rows, length, heads, head_dim]. Its free places are zeros, since a masked value must be finite."""
    return F.pad(tokens.transpose(1, 2), (0, 0, 0, max(tokens.size(1) // 2, _SPARE))).contiguous()
