"""Splitting the embedding and the head by their rows. The vocabulary need not divide among the ranks."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from gacc.launcher.model import placements
from gacc.launcher.parallel import exchanges, parameters
from gacc.launcher.parallel.groups import Groups
from gacc.launcher.parallel.tensor import linears
from gacc.ops.split_vocabulary import Share
from gacc.ops.token_rows import Table

_HOOKS = "joining_hooks"


def split(embedding: nn.Embedding, head: nn.Linear, groups: Groups) -> None:
    """Afterwards a call of either still gives its whole result, for the tokens that it is given."""
    of_embedding = parameters.placement_of(embedding, "weight", 0, "tensor", groups.tensor)
    of_head = parameters.placement_of(head, "weight", 0, "tensor", groups.tensor)  # First, since the two may be tied.
    parameters.split(embedding, "weight", of_embedding)
    linears.split_outputs(head, groups, of_head)
    for layer, placement in (embedding, of_embedding), (head, of_head):
        if isinstance(layer, Table):
            layer.own_tokens = placement.entries

    ids = of_embedding.entries
    embedding.num_embeddings = len(ids)
    padding_id = embedding.padding_idx
    embedding.padding_idx = padding_id - ids.start if padding_id is not None and padding_id in ids else None
    lookup = _SplitLookup(groups, ids)
    embedding.register_forward_pre_hook(lookup.take_own_ids)
    embedding.register_forward_hook(lookup.sum_rows)
    vars(head)[_HOOKS] = linears.join_outputs(head, groups)


def is_split(head: nn.Module | None) -> bool:
    return head is not None and _HOOKS in vars(head)


@contextlib.contextmanager
def own_logits_only(head: nn.Linear, groups: Groups) -> Iterator[Share]:
    """Meanwhile the head is a plain layer, which gives this rank's share of the logits."""
    for handle in vars(head)[_HOOKS]:
        handle.remove()
    placement = placements.own(head)["weight"]
    try:
        yield Share(
            placement.entries.start, placement.widest, placement.shape[0], partial(exchanges.stacked, groups.tensor)
        )
    finally:
        vars(head)[_HOOKS][:] = linears.join_outputs(head, groups)


class _SplitLookup:
    """Each rank looks up the ids that it has rows for, and gives zeros for the others."""

    def __init__(self, groups: Groups, ids: range) -> None:
        self._groups = groups
        self._ids = ids
        self._is_elsewhere = torch.empty(0, device="cpu")

    def take_own_ids(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        (ids,) = args
        if self._groups.is_sliced:
            ids = exchanges.joined(self._groups.tensor, -1, ids)
        self._is_elsewhere = (ids < self._ids.start) | (ids >= self._ids.stop)
        return ((ids - self._ids.start) % len(self._ids),)  # Spread out, since backward adds their zeros atomically.

    def sum_rows(self, _: nn.Module, args: object, rows: Tensor) -> Tensor:
        group = self._groups.tensor
        rows = rows.masked_fill(self._is_elsewhere[..., None], 0)
        if self._groups.is_sliced:
            return exchanges.reduce_scatter(group, rows, linears.TOKEN_DIM)
        return exchanges.linear(rows, partial(exchanges.summed, group), linears.no_backward)
