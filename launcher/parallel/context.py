"""Context parallelism, as in DeepSpeed-Ulysses (Jacobs et al., 2023).

Each rank has a slice of a row's tokens. Around attention, the ranks trade [tokens / ranks, heads] for
[tokens, heads / ranks], so attention itself runs unchanged on whole rows. The heads go in two rounds where they can,
and one round travels while the other is computed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import InputError
from gacc.launcher.io.text import divisors
from gacc.launcher.model import dropout
from gacc.launcher.parallel import exchanges
from gacc.launcher.parallel.groups import Groups
from gacc.ops.direct import compute_dtype
from gacc.ops.torch_private import tree_map_only
from gacc.ops.uncompiled import uncompiled

Attend = Callable[[Tensor, Tensor, Tensor, slice], Tensor]
"""Attention on whole rows [batch, length, heads, head_dim]. The slice says which of the layer's heads those are."""

_ROUNDS = 2


@dataclass(frozen=True)
class Ulysses:
    """How one attention layer gets to see whole rows."""

    groups: Groups
    has_split_heads: bool
    """Whether tensor parallelism splits the layer. If not, the ranks along that axis trade tokens for heads too."""

    @property
    def group(self) -> Group:
        return self.groups.context if self.has_split_heads else self.groups.tokens

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> Tensor:
        """Takes this rank's tokens of each, as [batch, length, heads, head_dim], and returns the same."""
        return uncompiled(self._run)(query, key, value, attend)

    def _run(self, query: Tensor, key: Tensor, value: Tensor, attend: Attend) -> Tensor:
        heads = query.size(2)
        if not self.groups.is_sliced:
            return attend(query, key, value, slice(heads))
        in_earlier_parts = self.groups.tensor.rank * heads if self.has_split_heads else 0
        if self.group.size > 1:
            return self._in_rounds(query, key, value, attend, in_earlier_parts)
        for _ in dropout.heads([in_earlier_parts]):
            mixed = attend(query, key, value, slice(heads))
        return mixed

    def _in_rounds(self, query: Tensor, key: Tensor, value: Tensor, attend: Attend, in_earlier_parts: int) -> Tensor:
        ranks = self.group.size
        if query.size(2) % ranks:
            raise InputError(
                f"An attention layer has {query.size(2)} heads for {ranks} ranks of parallel.context or "
                f"parallel.tensor. Use one of: {divisors(query.size(2))}."
            )
        key = _with_enough_heads(key, ranks)
        value = _with_enough_heads(value, ranks)
        own_heads = query.size(2) // ranks
        own_key_heads = key.size(2) // ranks
        key_rounds = _ROUNDS if own_key_heads % _ROUNDS == 0 else 1
        shares_one_key_head = own_key_heads == 1 and own_heads % _ROUNDS == 0
        rounds = _ROUNDS if shares_one_key_head else key_rounds
        width = own_heads // rounds
        starts = [self.group.rank * own_heads + index * width for index in range(rounds)]

        queries = _by_round(query, ranks, rounds)
        keys = _by_round(key, ranks, key_rounds)
        values = _by_round(value, ranks, key_rounds)
        one_each = [1] * ranks
        with exchanges.Sending(self.group) as sending:
            arriving = []
            for index in range(rounds):
                own = [queries[index], keys[index], values[index]] if index < key_rounds else [queries[index]]
                arriving.append([sending.begin(x, one_each, one_each) for x in own])
            leaving = []
            for index in dropout.heads([in_earlier_parts + start for start in starts]):
                query, *others = (exchanges.unstacked(wait(), 1) for wait in arriving[index])
                if others:  # A round with no keys of its own has those of the first.
                    key, value = others
                mixed = attend(query, key, value, slice(starts[index], starts[index] + width))
                leaving.append(sending.begin(exchanges.in_parts(mixed, ranks, 1), one_each, one_each))
            by_round = [wait().movedim(0, 2) for wait in leaving]
        return torch.stack(by_round, 3).flatten(2, 4)


def _with_enough_heads(x: Tensor, ranks: int) -> Tensor:
    """Repeats key or value heads until they divide among the ranks."""
    copies = ranks // math.gcd(x.size(2), ranks)
    return x if copies == 1 else x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3)


def _by_round(x: Tensor, ranks: int, rounds: int) -> tuple[Tensor, ...]:
    """For each round, the heads that each rank is to get, as [ranks, batch, length, heads, head_dim]."""
    heads = torch.unflatten(x.to(compute_dtype(x)), 2, (ranks, rounds, -1))
    return heads.movedim(2, 0).unbind(3)


def run_on_whole_rows(module: nn.Module, groups: Groups) -> None:
    """For a layer that mixes tokens and has no heads to trade: each rank runs it on whole rows, and keeps a slice."""
    hooks = _WholeRows(groups)
    module.register_forward_pre_hook(torch.compiler.disable(hooks.gather), with_kwargs=True)
    module.register_forward_hook(torch.compiler.disable(hooks.slice))


@dataclass
class _WholeRows:
    groups: Groups
    length: int = 0
    """That of the slice which the running call was given."""

    def gather(self, _: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self.groups.is_sliced:
            return None
        self.length = next(x for x in (*args, *options.values()) if isinstance(x, Tensor)).size(1)

        def whole(x: Tensor) -> Tensor:
            return exchanges.gather(self.groups.tokens, x, 1) if x.shape[1:2] == (self.length,) else x

        return tree_map_only(Tensor, whole, (args, options))

    def slice(self, _: nn.Module, args: object, output: object) -> Any:
        if not self.groups.is_sliced:
            return None
        group = self.groups.tokens

        def own(x: Tensor) -> Tensor:
            is_whole = x.shape[1:2] == (self.length * group.size,)
            return exchanges.own_part(group, 1, x).clone() if is_whole else x

        return tree_map_only(Tensor, own, output)
