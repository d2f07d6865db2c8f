"""Whole tensors for an optimizer whose state is in pieces.

Each tensor has one owner among the data-parallel ranks. The tensors go in rounds, which bound the memory:

1. An all-to-all in each sharding group takes the pieces to their owners.
2. An owner works on its tensors, those of one shape as a batch.
3. An all-to-all takes the results back to the pieces.
4. Where the state has several replicas, as at stage 0, each has done a share, and broadcasts it to the others.

While one round is worked on, the next is on its way to the owners, and the last on its way back.
"""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gacc.ops.layout import TensorSpec
from gacc.ops.owners import Owner, Round, Slice, Slices, assign, in_rounds
from gacc.ops.piece import Piece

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
        """Sends each rank its run of `sent`, and fills `received` with a run from each."""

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
    """The ranks that hold pieces of the tensors, and the runs that each holds."""

    runs: Slices
    shards: Peers = Alone()
    """The ranks whose pieces together make one copy of the state."""
    replicas: Peers = Alone()
    """The ranks that hold the same pieces as this one."""

    @classmethod
    def alone(cls, pieces: Sequence[Piece]) -> "Ranks":
        return cls({piece.name: [Slice(0, 0, len(piece.master))] for piece in pieces})


@dataclass(frozen=True)
class _Part:
    """This rank's part in one round."""

    pieces: dict[int, list[Piece]]
    """Its pieces, by the replica that works on them, in the order of their owners."""
    sent: list[int]
    received: list[int]
    owned: list[TensorSpec]
    lengths: list[int]
    """Those of the runs of the owned tensors, as they arrive."""
    order: list[int]
    """The runs' places in `lengths`, as they lie in the tensors."""


class _UnderWay(NamedTuple):
    part: _Part
    values: dict[int, Tensor]
    """The elements of the part's pieces, by replica."""
    runs: Tensor
    """The owned tensors' runs."""
    transfer: Transfer


class WholeTensors:
    """Takes tensors from their pieces to one owner each, and the results back."""

    def __init__(
        self, costs: Mapping[TensorSpec, float], pieces: Sequence[Piece], ranks: Ranks, device: torch.device
    ) -> None:
        """Takes the tensors that are needed whole, each with the cost of the work on it. Other stages' are left out."""
        self.tensors = list(costs)
        self.names = frozenset(tensor.name for tensor in costs)
        self._ranks, self._device, self._pieces = ranks, device, {piece.name: piece for piece in pieces}
        here = {tensor: cost for tensor, cost in costs.items() if ranks.runs.get(tensor.name)}
        self.owners = assign(here, ranks.runs, ranks.shards.size, ranks.replicas.size)
        self._planned: tuple[Set[str], list[_Part]] = frozenset(), []

    def owned(self) -> list[TensorSpec]:
        """The tensors that this rank works on, the same in every update."""
        here = Owner(self._ranks.replicas.rank, self._ranks.shards.rank)
        return [tensor for tensor, owner in self.owners.items() if owner == here]

    def rounds(self, used: Set[str]) -> list[Round]:
        return in_rounds({tensor: owner for tensor, owner in self.owners.items() if tensor.name in used}, ROUND)

    def elements_sent(self, reads: int = 1) -> int:
        """How many elements all the ranks together send when every tensor is used."""
        runs, copies = self._ranks.runs, self._ranks.replicas.size - 1
        return sum(
            copies * tensor.numel + (reads + 1) * sum(x.length for x in runs[tensor.name] if x.rank != owner.rank)
            for tensor, owner in self.owners.items()
        )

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
        if self._planned[0] != used:
            self._planned = used, list(map(self._part, self.rounds(used)))
        parts = self._planned[1]
        sends = ([self._send(part, dtype, read) for read in reads] for part in parts)
        coming = deque(itertools.islice(sends, 1))
        going: deque[_UnderWay] = deque()
        while coming:
            coming.extend(itertools.islice(sends, 1))
            going.append(self._work(coming.popleft(), work))
            if len(going) > 1:
                self._finish(going.popleft(), write)
        if going:
            self._finish(going.popleft(), write)

    def _part(self, round: Round) -> _Part:
        runs, shards, replicas = self._ranks
        pieces: dict[int, list[Piece]] = {replicas.rank: []}
        sent, received = [0] * shards.size, [0] * shards.size
        for owner, tensors in round.items():
            held = [self._pieces[tensor.name] for tensor in tensors if tensor.name in self._pieces]
            pieces.setdefault(owner.replica, []).extend(held)
            if owner.replica == replicas.rank:
                sent[owner.rank] = sum(len(piece.master) for piece in held)
        owned = round.get(Owner(replicas.rank, shards.rank), [])
        arriving = sorted((run.rank, place, run) for place, tensor in enumerate(owned) for run in runs[tensor.name])
        for rank, _, run in arriving:
            received[rank] += run.length
        order = sorted(range(len(arriving)), key=lambda index: (arriving[index][1], arriving[index][2].offset))
        return _Part(dict(sorted(pieces.items())), sent, received, owned, [run.length for *_, run in arriving], order)

    def _send(self, part: _Part, dtype: torch.dtype, read: Visit) -> _UnderWay:
        values = {}
        for replica, pieces in part.pieces.items():
            values[replica] = torch.empty(sum(len(piece.master) for piece in pieces), dtype=dtype, device=self._device)
            if pieces:
                read(pieces, values[replica])
        own = values[self._ranks.replicas.rank]
        runs = own.new_empty(sum(part.received))
        return _UnderWay(part, values, runs, self._ranks.shards.all_to_all(runs, own, part.received, part.sent))

    def _work(self, arriving: Sequence[_UnderWay], work: Work) -> _UnderWay:
        """Works on a round. The results go back in the buffers of its first value."""
        (part, values, runs, _), start = arriving[0], 0
        for each in arriving:
            each.transfer.wait()
        splits = [each.runs.split(part.lengths) if part.lengths else () for each in arriving]
        # The pipeline stages that share a tensor must get the same bits for it, so it is batched with no other.
        for _, alike in itertools.groupby(part.owned, lambda tensor: tensor.name if tensor.tied else tensor.shape):
            batch = list(alike)
            places = part.order[start : start + sum(len(self._ranks.runs[tensor.name]) for tensor in batch)]
            inputs = [[split[place] for place in places] for split in splits]
            results = work(batch, *(torch.cat(own).view(len(batch), *batch[0].shape) for own in inputs)).reshape(-1)
            torch._foreach_copy_(inputs[0], results.split([part.lengths[place] for place in places]))
            start += len(places)
        back = self._ranks.shards.all_to_all(values[self._ranks.replicas.rank], runs, part.sent, part.received)
        return arriving[0]._replace(transfer=back)

    def _finish(self, leaving: _UnderWay, write: Visit) -> None:
        leaving.transfer.wait()
        shares = {replica: pieces for replica, pieces in leaving.part.pieces.items() if pieces}
        copies = [self._ranks.replicas.broadcast(leaving.values[replica], replica) for replica in shares]
        for (replica, pieces), copy in zip(shares.items(), copies, strict=True):
            copy.wait()
            write(pieces, leaving.values[replica])
