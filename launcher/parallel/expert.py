"""Expert parallelism: each rank holds some of every layer's experts, and tokens travel to their experts and back.

Each assignment travels as one row, and none is dropped. The numbers of rows must reach the host, so a layer costs one
host sync. Many tokens go in two rounds, and one round travels while the other is computed.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from gacc.launcher.distributed.collectives import Group
from gacc.launcher.errors import InputError
from gacc.launcher.model import experts
from gacc.launcher.parallel import exchanges, parameters
from gacc.launcher.parallel.groups import Groups
from gacc.ops.direct import compute_dtype
from gacc.ops.dropout import Mask
from gacc.ops.grouped import Routing
from gacc.ops.torch_private import FakeTensor
from gacc.ops.uncompiled import uncompiled
from gacc.ops.unwatched import unwatched

FEWEST_ROWS = 512
"""The fewest rows for the mean expert in each of two rounds. A round reads all the weights, so it must not be short."""


def split(model: nn.Module, groups: Groups) -> None:
    """Leaves each module of stacked experts with this rank's share of them."""
    group = groups.expert
    for path, module in experts.find(model).items():
        for owner, name in experts.stacked_places(module):
            placement = parameters.placement_of(owner, name, 0, "expert", group)
            if not parameters.keeps_blocks(owner, name, placement):
                raise InputError(
                    f"parallel.expert={group.size} would cut through the blocks of 64 in which lora.quantize holds "
                    f"{path}.{name}. Use a smaller parallel.expert, or lora.quantize=null."
                )
            parameters.split(owner, name, placement)
        vars(module)["forward"] = functools.partial(_forward, module, groups)


def _forward(
    module: nn.Module, groups: Groups, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return uncompiled(_run)(module, groups.expert, hidden_states, top_k_index, top_k_weights)


class _Round(NamedTuple):
    tokens: slice
    sent: list[int]
    """The number of rows for each rank."""
    received: list[int]
    loads: Tensor
    """The rows from each rank for each of this one's experts, [ranks, experts]."""


@unwatched
def _run(module: Any, group: Group, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    own_experts = experts.count(module)
    masks = experts.token_masks(module, x)
    rounds = _plan_rounds(group, choices, own_experts)
    rows = x.to(compute_dtype(x))
    with exchanges.Sending(group) as sending:
        trips = [_Trip(sending, each, Routing.of(choices[each.tokens], own_experts * group.size)) for each in rounds]
        arriving = [trip.leave(rows, weights, masks) for trip in trips]
        returning = []
        for trip, arrive in zip(trips, arriving, strict=True):
            outputs = _compute(module, group, trip.round, *arrive())
            returning.append(trip.come_back(outputs))
        sums = [wait() for wait in returning]
    return (sums[0] if len(sums) == 1 else torch.cat(sums)).to(x.dtype)


def _plan_rounds(group: Group, choices: Tensor, own_experts: int) -> list[_Round]:
    """Every rank learns every rank's counts, so all decide alike."""
    middle = len(choices) // 2
    halves = [slice(middle), slice(middle, None)]
    counts = torch.zeros(2, own_experts * group.size, dtype=torch.int64, device=choices.device)
    for own, half in zip(counts, halves, strict=True):
        chosen = choices[half].flatten().long()
        own.scatter_add_(0, chosen, torch.ones_like(chosen))
    loads = exchanges.stacked(group, counts).view(group.size, 2, group.size, own_experts)

    sizes = _sizes(loads, [choices[half].numel() for half in halves])

    def round_of(tokens: slice, chosen: slice) -> _Round:
        rows = sizes[:, chosen].sum(1)
        own_loads = loads[:, chosen, group.rank].sum(1)
        return _Round(tokens, rows[group.rank].tolist(), rows[:, group.rank].tolist(), own_loads)

    if sizes.sum() < 2 * FEWEST_ROWS * own_experts * group.size:
        return [round_of(slice(None), slice(None))]
    return [round_of(half, slice(index, index + 1)) for index, half in enumerate(halves)]


def _sizes(loads: Tensor, own_rows: list[int]) -> NDArray[np.int64]:
    """The numbers of rows on the host, as [senders, halves, receivers]. With no values, the routing counts as even."""
    if not isinstance(loads, FakeTensor):
        return np.array(loads.sum(3).tolist())
    ranks = np.arange(len(loads))
    turns = np.add.outer(ranks, ranks) % len(loads)
    return np.stack([(rows + turns) // len(loads) for rows in own_rows], 1)


@dataclass
class _Trip:
    """One round's assignments, on their way to their experts and back."""

    sending: exchanges.Sending
    round: _Round
    routing: Routing

    def leave(
        self, x: Tensor, weights: Tensor, masks: experts.Masks
    ) -> Callable[[], tuple[Tensor, Tensor, experts.Masks]]:
        """Starts to send each assignment's token, weight and dropout keys. The result waits for those that come."""
        tokens = self.round.tokens
        rows = self._send(exchanges.linear(x[tokens], self._by_assignment, self._by_token))
        own_weights = self._send(weights[tokens].flatten().index_select(0, self.routing.order))
        keys = [None if mask is None else self._send(self._by_assignment(mask.rows[tokens])) for mask in masks]

        def arrive() -> tuple[Tensor, Tensor, experts.Masks]:
            own_masks = [_with_rows(mask, wait) for mask, wait in zip(masks, keys, strict=True)]
            return rows(), own_weights(), experts.Masks(*own_masks)

        return arrive

    def come_back(self, outputs: Tensor) -> Callable[[], Tensor]:
        """Starts to return the experts' outputs. The result waits for this rank's, and sums those of each token."""
        wait = self.sending.begin(outputs, self.round.received, self.round.sent)
        return lambda: exchanges.linear(wait(), self._by_token, self._by_assignment)

    def _send(self, rows: Tensor) -> Callable[[], Tensor]:
        return self.sending.begin(rows, self.round.sent, self.round.received)

    def _by_assignment(self, of_tokens: Tensor) -> Tensor:
        return of_tokens.index_select(0, self.routing.tokens)

    def _by_token(self, of_assignments: Tensor) -> Tensor:
        return self.routing.summed(of_assignments)


def _with_rows(mask: Mask | None, wait: Callable[[], Tensor] | None) -> Mask | None:
    return None if mask is None or wait is None else mask._replace(rows=wait())


def _with_one_more_row(mask: Mask | None) -> Mask | None:
    return None if mask is None else mask._replace(rows=F.pad(mask.rows, (0, 1)))


def _compute(module: Any, group: Group, round: _Round, rows: Tensor, weights: Tensor, masks: experts.Masks) -> Tensor:
    """The weighted output for each row that has come."""
    count = len(rows)
    own_experts = round.loads.size(1)
    if count:
        every_expert = torch.arange(own_experts, device=rows.device).repeat(group.size)
        choices = every_expert.repeat_interleave(round.loads.flatten(), output_size=count)
    else:  # One row of zeros gives this rank the graph, and so the order of collectives, that the others have.
        choices = torch.zeros(1, dtype=torch.int64, device=rows.device)
        rows = F.pad(rows, (0, 0, 0, 1))
        weights = F.pad(weights, (0, 1))
        masks = experts.Masks(*map(_with_one_more_row, masks))
    outputs = experts.compute(module, rows, choices[:, None], weights[:, None], masks, group.rank * own_experts)
    return outputs if count else outputs[:0]
