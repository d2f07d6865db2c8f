"""Dealing the tokens that are predicted among the ranks that split a batch, so that the head's work is even.

Each rank gets the same number of slots, and some may be empty. The deal is worked out on the host.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.parallel import exchanges
from gacc.ops import host_copies
from gacc.ops.layout import ceil_div
from gacc.ops.pinned import to_device
from gacc.ops.torch_private import FakeTensor

Indices = NDArray[np.int64]


class Deal:
    def __init__(self, group: Group, tokens: Tensor, predict_indices: Tensor | None, moves: bool) -> None:
        """Takes the whole batch's ids, and the indices that count through them. Without `moves`, no row travels."""
        self._group = group
        self._device = tokens.device
        self.shape = tokens.shape if predict_indices is None else predict_indices.shape
        """That of the labels."""
        indices = _on_host(predict_indices, tokens.numel())
        own_length = ceil_div(tokens.size(1), group.size)
        rows, places = np.divmod(indices, tokens.size(1))
        owners, own_places = np.divmod(places, own_length)

        # In the order of their owners, the rows that a rank has and those that it gets are two ranges.
        order = np.argsort(owners, kind="stable")
        has = np.cumsum([0, *np.bincount(owners, minlength=group.size)])
        gets = has
        if moves and predict_indices is not None:
            gets = np.minimum(np.arange(group.size + 1) * ceil_div(len(indices), group.size), len(indices))
        self._moves = not np.array_equal(has, gets)
        self._sent = np.diff(gets.clip(has[group.rank], has[group.rank + 1])).tolist()
        self._received = np.diff(has.clip(gets[group.rank], gets[group.rank + 1])).tolist()
        self._own_rows = self._upload((rows * own_length + own_places)[order[has[group.rank] : has[group.rank + 1]]])

        self.slots = max(int(np.diff(gets).max()), 1)
        """Those of each rank."""
        takers = np.repeat(np.arange(group.size), np.diff(gets))
        slot_of = np.empty_like(order)
        slot_of[order] = takers * self.slots + np.arange(len(order)) - gets[takers]
        self._slot_of = self._upload(slot_of)
        self._slot_of_on_host = slot_of
        self.token_indices = self._upload(self._by_slot_on_host(indices, 0))
        """The token in each slot."""

    def _upload(self, values: Indices) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)

    def own_rows(self, x: Tensor) -> Tensor:
        """From this rank's tokens, [batch, length, width], to its slots, [slots, width]."""
        rows = x.flatten(0, 1).index_select(0, self._own_rows)
        if self._moves:
            with exchanges.Sending(self._group) as sending:
                rows = sending.begin(rows, self._sent, self._received)()
        return rows if len(rows) == self.slots else F.pad(rows, (0, 0, 0, self.slots - len(rows)))

    def by_slot(self, values: Tensor, empty: int) -> Tensor:
        """From a label for each predicted token to one for each slot of all the ranks. The host still knows them."""
        filled = values.new_full((self._group.size * self.slots,), empty, device=self._device)
        filled.index_copy_(0, self._slot_of, values.flatten().to(self._device))
        known = host_copies.on_host(values)
        if known is not None and not filled.is_cpu:
            host_copies.remember(filled, torch.from_numpy(self._by_slot_on_host(known.flatten().tolist(), empty)))
        return filled

    def _by_slot_on_host(self, values: ArrayLike, empty: int) -> Indices:
        filled = np.full(self._group.size * self.slots, empty, np.int64)
        filled[self._slot_of_on_host] = values
        return filled

    def by_token(self, values: Tensor) -> Tensor:
        """From a row for each slot of all the ranks to one for each predicted token, in the shape of the labels."""
        return values.index_select(0, self._slot_of).view(*self.shape, *values.shape[1:])


def _on_host(indices: Tensor | None, tokens: int) -> Indices:
    if indices is None:
        return np.arange(tokens)
    known = host_copies.on_host(indices)
    if known is None and isinstance(indices, FakeTensor):  # In a plan, they are taken to be spread evenly.
        return np.arange(len(indices)) * tokens // max(len(indices), 1)
    return np.array((indices if known is None else known).tolist(), np.int64)
