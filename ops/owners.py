"""Which rank works on each whole tensor, and in which round. Pure arithmetic: nothing is allocated here."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gacc.ops.layout import Bucket, TensorSpec


class Slice(NamedTuple):
    """The part of a flattened tensor that one rank of a sharding group holds."""

    rank: int
    offset: int
    length: int


class Owner(NamedTuple):
    replica: int
    rank: int


Slices = Mapping[str, Sequence[Slice]]
"""The runs of each tensor, by its name."""
Round = dict[Owner, list[TensorSpec]]


def slices_in(buckets: Iterable[Bucket]) -> Slices:
    runs = defaultdict(list)
    for bucket in buckets:
        for rank in range(bucket.ranks):
            for segment in bucket.segments(rank):
                runs[segment.name].append(Slice(rank, segment.tensor_offset, segment.length))
    return runs


def assign(costs: Mapping[TensorSpec, float], runs: Slices, ranks: int, replicas: int) -> dict[TensorSpec, Owner]:
    """Gives each tensor to the owner with the least work so far, the costliest first.

    Tensors of one cost and shape then trade places, so that as many as possible go to a rank that holds them already.
    """
    loads = [(0.0, Owner(replica, rank)) for replica in range(replicas) for rank in range(ranks)]
    alike = defaultdict(list)
    for tensor, cost in costs.items():
        alike[cost, tensor.shape].append(tensor)
    owners: dict[TensorSpec, Owner] = {}
    for (cost, _), tensors in sorted(alike.items(), reverse=True):
        places = defaultdict(list)
        for _tensor in tensors:
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + cost, owner))
            places[owner.rank].append(owner)
        held = [(run, tensor) for tensor in tensors for run in runs[tensor.name]]
        chosen: dict[TensorSpec, Owner] = {}
        for run, tensor in sorted(held, key=lambda each: -each[0].length):
            if tensor not in chosen and places[run.rank]:
                chosen[tensor] = places[run.rank].pop()
        left = (owner for each in places.values() for owner in each)
        owners |= {tensor: chosen.get(tensor) or next(left) for tensor in tensors}
    return owners


def in_rounds(owners: Mapping[TensorSpec, Owner], limit: int) -> list[Round]:
    """Cuts each owner's tensors into rounds of at most `limit` elements, or of the largest tensor if that is more."""
    limit = max([limit, *(tensor.numel for tensor in owners)])
    rounds: list[Round] = []
    filling: dict[Owner, tuple[int, int]] = {}
    for tensor, owner in owners.items():
        number, filled = filling.get(owner, (0, 0))
        if filled + tensor.numel > limit:
            number, filled = number + 1, 0
        filling[owner] = number, filled + tensor.numel
        if number == len(rounds):
            rounds.append({})
        rounds[number].setdefault(owner, []).append(tensor)
    return [dict(sorted(each.items())) for each in rounds]
