"""A frozen table with one row for each token, of which a few rows train.

`lora_rows` [trained tokens, width] is added to those rows. It is never added into the table, so no gradient of the
table's size exists.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gacc.ops.torch_private import own_parameters


class Shift(NamedTuple):
    """What trained rows add to the logits."""

    ids: Tensor
    """The columns that change."""
    values: Tensor
    """[positions, len(ids)]"""

    def add_to(self, logits: Tensor) -> Tensor:
        return logits.index_add_(-1, self.ids, self.values.to(logits.dtype))


class Table(nn.Module):
    lora_rows: nn.Parameter
    token_ids: Tensor
    """The token of each of `lora_rows`."""
    token_slots: Tensor
    """For each token, its place in `lora_rows`. A frozen token has the place after the last."""
    own_tokens: range | None = None
    """The tokens that the table has rows for, if ranks split the vocabulary. `lora_rows` is whole all the same."""

    def own_rows(self) -> tuple[Tensor, Tensor]:
        """`token_ids` as indices into the table, and `lora_rows`. The row of another rank's token is zeros."""
        if self.own_tokens is None:
            return self.token_ids, self.lora_rows
        ids = self.token_ids - self.own_tokens.start
        is_own = (ids >= 0) & (ids < len(self.own_tokens))
        return ids * is_own, self.lora_rows * is_own[:, None]

    @property
    def frozen_weight(self) -> Tensor:
        weight: Tensor = own_parameters(self)["weight"]
        return weight


class Embedding(Table, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        frozen = F.embedding(input, self.frozen_weight)
        # In fp32, since a frequent token's gradient is a long sum.
        changes = F.pad(self.lora_rows.float(), (0, 0, 0, 1))
        tokens = input if self.own_tokens is None else input + self.own_tokens.start
        change = F.embedding(self.token_slots[tokens], changes, padding_idx=len(self.token_ids))
        return (frozen + change).to(frozen.dtype)


class Head(Table, nn.Linear):
    def shift(self, hidden: Tensor) -> Shift:
        ids, rows = self.own_rows()
        return Shift(ids, F.linear(hidden, rows))

    def forward(self, input: Tensor) -> Tensor:
        return self.shift(input).add_to(F.linear(input, self.frozen_weight, self.bias))


def merged(weight: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    return torch.index_add(weight, 0, ids.to(weight.device), rows.to(weight.dtype))
