"""Whole tensors for an optimizer whose state is in pieces.

Each tensor has one owner among the data-parallel ranks. The tensors go in rounds, which bound the memory:

1. An all-to-all in each sharding group takes the pieces to their owners.
2. An owner works on its tensors, those of one shape as a batch.
3. An all-to-all takes the results back to the pieces.
4. Where the state has several replicas, as at stage 0, each has done a share, and broadcasts it to the others.

While one round is worked on, the next is on its way to the owners, and the one before is on its way back.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gacc.ops.layout import TensorSpec
from gacc.ops.link import Link
from gacc.ops.owners import Owner, Round, Slice, Slices, assign, in_rounds
from gacc.ops.piece import Piece
from gacc.ops.torch_private import foreach_copy_

ROUND = 1 << 23
"""The most elements that an owner takes in a round, unless one tensor is larger."""

Visit = Callable[[Sequence[Piece], Tensor], None]
"""Takes some pieces, and a vector that has their elements one after another."""
Work = Callable[..., Tensor]
"""Takes the specs of a batch of tensors, then each of their values as [count, *shape], and returns that shape."""


class Transfer(Protocol):
    def wait(self) -> None: ...


class Peers(Protocol):
    rank: int
    size: int

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Transfer:
        """Sends each rank its slice of `sent`, and fills `received` with a slice from each."""

    def broadcast(self, tensor: Tensor, source: int = 0) -> Transfer: ...


class Alone:
    """The peers of a rank that has none."""

    rank, size = 0, 1

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Transfer:
        received.copy_(sent)
        return self

    def broadcast(self, tensor: Tensor, source: int = 0) -> Transfer:
        return self

    def wait(self) -> None:
        """Has nothing to wait for."""


class Ranks(NamedTuple):
    """The ranks that hold pieces of the tensors, and the slices that each holds."""

    slices: Slices
    shards: Peers = Alone()
    """The ranks whose pieces together make one copy of the state."""
    replicas: Peers = Alone()
    """The ranks that hold the same pieces as this one."""

    @classmethod
    def alone(cls, pieces: Sequence[Piece]) -> "Ranks":
        return cls({piece.name: [Slice(0, 0, len(piece.master))] for piece in pieces})


@dataclass(frozen=True)
class _Share:
    """This rank's share of one round."""

    pieces: dict[int, list[Piece]]
    """Its pieces, by the replica that works on them, in the order of their owners."""
    sent: list[int]
    """The number of elements that it sends to each rank of its sharding group."""
    received: list[int]
    """The number of elements that it gets from each."""
    owned: list[TensorSpec]
    lengths: list[int]
    """The lengths of the owned tensors' slices, in the order in which they arrive."""
    order: list[int]
    """The indices into `lengths`, in the order in which the slices lie in the tensors."""


class _UnderWay(NamedTuple):
    """One kind of value of a round, while it travels to the owners or back."""

    share: _Share
    values: dict[int, Tensor]
    """The elements of this rank's pieces, by replica."""
    slices: Tensor
    """The slices of the owned tensors, one after another."""
    transfer: Transfer


class _Arrival(NamedTuple):
    """A slice of an owned tensor. These sort in the order in which they arrive."""

    rank: int
    tensor_index: int
    offset: int
    length: int


class WholeTensors:
    """Takes tensors from their pieces to one owner each, and the results back."""

    def __init__(
        self,
        costs: Mapping[TensorSpec, float],
        pieces: Sequence[Piece],
        ranks: Ranks,
        device: torch.device,
        link: Link | None = None,
    ) -> None:
        """Takes the tensors that are needed whole, each with the cost of the work on it."""
        self.tensors = list(costs)
        self.names = frozenset(tensor.name for tensor in costs)
        self.link = link or Link(device)
        """How a read or a write reaches the masters and moments of its pieces."""
        self._ranks = ranks
        self._device = device
        self._pieces = {piece.name: piece for piece in pieces}
        # A tensor with no slices belongs to another pipeline stage.
        here = {tensor: cost for tensor, cost in costs.items() if ranks.slices.get(tensor.name)}
        self.owners = assign(here, ranks.slices, ranks.shards.size, ranks.replicas.size)
        self._shares: list[_Share] = []
        self._shares_are_for: Set[str] = frozenset()

    def owned(self) -> list[TensorSpec]:
        """The tensors that this rank works on, the same in every update."""
        here = Owner(self._ranks.replicas.rank, self._ranks.shards.rank)
        return [tensor for tensor, owner in self.owners.items() if owner == here]

    def rounds(self, used: Set[str]) -> list[Round]:
        return in_rounds({tensor: owner for tensor, owner in self.owners.items() if tensor.name in used}, ROUND)

    def elements_sent(self, reads: int = 1) -> int:
        """How many elements all the ranks together send when every tensor is used."""
        total = 0
        for tensor, owner in self.owners.items():
            elsewhere = sum(each.length for each in self._ranks.slices[tensor.name] if each.rank != owner.rank)
            total += (reads + 1) * elsewhere  # To the owner for each read, and once back.
            total += (self._ranks.replicas.size - 1) * tensor.numel
        return total

    def map(
        self, used: Set[str], dtype: torch.dtype, read: Visit, work: Callable[[Tensor], Tensor], write: Visit
    ) -> None:
        """Passes values of the `used` tensors through `work` on their owners. Every rank must call it.

        `read` fills a vector for some pieces. `work` takes whole tensors [count, *shape], and returns that shape.
        `write` gets the results for the same pieces. Each piece of this rank is read and written once.
        """
        self.apply(used, dtype, [read], lambda _, batch: work(batch), write)

    def apply(self, used: Set[str], dtype: torch.dtype, reads: Sequence[Visit], work: Work, write: Visit) -> None:
        """Has each tensor's owner run `work` on the specs and on the values of every read, and writes the results."""
        if self._shares_are_for != used:
            self._shares = [self._share_of(each) for each in self.rounds(used)]
            self._shares_are_for = used
        shares = self._shares
        arriving: deque[list[_UnderWay]] = deque()
        returning: deque[_UnderWay] = deque()
        for number, share in enumerate(shares):
            if number == 0:
                arriving.append([self._send(share, dtype, read) for read in reads])
            if number + 1 < len(shares):
                arriving.append([self._send(shares[number + 1], dtype, read) for read in reads])
            returning.append(self._work(arriving.popleft(), work))
            if number > 0:
                self._finish(returning.popleft(), write)
        if returning:
            self._finish(returning.popleft(), write)

    def _share_of(self, round: Round) -> _Share:
        slices, shards, replicas = self._ranks
        pieces: dict[int, list[Piece]] = {replicas.rank: []}
        sent = [0] * shards.size
        for owner, tensors in round.items():
            held = [self._pieces[tensor.name] for tensor in tensors if tensor.name in self._pieces]
            pieces.setdefault(owner.replica, []).extend(held)
            if owner.replica == replicas.rank:
                sent[owner.rank] = sum(len(piece.master) for piece in held)

        owned = round.get(Owner(replicas.rank, shards.rank), [])
        received = [0] * shards.size
        arrivals = []
        for tensor_index, tensor in enumerate(owned):
            for each in slices[tensor.name]:
                arrivals.append(_Arrival(each.rank, tensor_index, each.offset, each.length))
                received[each.rank] += each.length
        arrivals.sort()
        lengths = [arrival.length for arrival in arrivals]
        order = sorted(range(len(arrivals)), key=lambda index: (arrivals[index].tensor_index, arrivals[index].offset))
        return _Share(dict(sorted(pieces.items())), sent, received, owned, lengths, order)

    def _send(self, share: _Share, dtype: torch.dtype, read: Visit) -> _UnderWay:
        values = {}
        for replica, pieces in share.pieces.items():
            values[replica] = torch.empty(sum(len(piece.master) for piece in pieces), dtype=dtype, device=self._device)
            if pieces:
                read(pieces, values[replica])
        own = values[self._ranks.replicas.rank]
        slices = own.new_empty(sum(share.received))
        transfer = self._ranks.shards.all_to_all(slices, own, share.received, share.sent)
        return _UnderWay(share, values, slices, transfer)

    def _work(self, arriving: Sequence[_UnderWay], work: Work) -> _UnderWay:
        """Works on a round. The results go back in the buffers of its first kind of value."""
        for each in arriving:
            each.transfer.wait()
        share, values, slices, _ = arriving[0]
        splits = [each.slices.split(share.lengths) if share.lengths else () for each in arriving]
        start = 0
        for _, alike in itertools.groupby(share.owned, _batch_key):
            batch = list(alike)
            count = sum(len(self._ranks.slices[tensor.name]) for tensor in batch)
            indices = share.order[start : start + count]
            start += count
            inputs = [[split[index] for index in indices] for split in splits]
            stacked = (_joined(torch.cat(parts), batch[0]) for parts in inputs)
            results = _in_parts(work(batch, *stacked), batch[0])
            foreach_copy_(inputs[0], results.split([share.lengths[index] for index in indices]))
        own = values[self._ranks.replicas.rank]
        transfer = self._ranks.shards.all_to_all(own, slices, share.sent, share.received)
        return _UnderWay(share, values, slices, transfer)

    def _finish(self, returning: _UnderWay, write: Visit) -> None:
        returning.transfer.wait()
        by_replica = {replica: pieces for replica, pieces in returning.share.pieces.items() if pieces}
        broadcasts = [self._ranks.replicas.broadcast(returning.values[replica], replica) for replica in by_replica]
        for (replica, pieces), broadcast in zip(by_replica.items(), broadcasts, strict=True):
            broadcast.wait()
            write(pieces, returning.values[replica])


def _batch_key(tensor: TensorSpec) -> object:
    """Neighbours with the same key are worked on as one batch."""
    # The pipeline stages that share a tied tensor must get the same bits for it, so it is batched with no other.
    if tensor.tied:
        return tensor.name
    return tensor.shape, _interleaving(tensor)


def _interleaving(tensor: TensorSpec) -> tuple[int, int] | None:
    """The number of a tensor's parts and of the runs in each, unless the parts lie one after another."""
    placement = tensor.placement
    if placement is None or placement.run_count == 1:
        return None
    return placement.parts, placement.run_count


def _joined(values: Tensor, like: TensorSpec) -> Tensor:
    """A vector that has tensors part by part, as [count, *shape]."""
    count = len(values) // like.numel
    interleaving = _interleaving(like)
    if interleaving is not None:
        values = values.view(count, *interleaving, -1).transpose(1, 2)
    return values.reshape(count, *like.shape)


def _in_parts(tensors: Tensor, like: TensorSpec) -> Tensor:
    """The inverse of `_joined`."""
    interleaving = _interleaving(like)
    if interleaving is not None:
        tensors = tensors.reshape(len(tensors), *reversed(interleaving), -1).transpose(1, 2)
    return tensors.reshape(-1)
