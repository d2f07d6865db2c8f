"""Which rank works on each whole tensor, and in which round. Pure arithmetic: nothing is allocated here."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gacc.ops.layout import Bucket, TensorSpec


class Slice(NamedTuple):
    """The part of a flattened tensor that one rank of a sharding group holds."""

    rank: int
    offset: int
    """In a split tensor, it counts through the parts, one after another."""
    length: int


class Owner(NamedTuple):
    """A data-parallel rank: its copy of the state, and its rank in that copy's sharding group."""

    replica: int
    rank: int


Slices = Mapping[str, Sequence[Slice]]
"""The slices of each tensor, by its name."""
Round = dict[Owner, list[TensorSpec]]
"""The tensors that each owner works on at the same time."""


def slice_of(tensor: TensorSpec, rank: int, local_offset: int, length: int) -> Slice:
    """The slice that starts at `local_offset` in the part that `tensor` describes."""
    placement = tensor.placement
    in_earlier_parts = 0 if placement is None else placement.runs.start * placement.run_count
    return Slice(rank, in_earlier_parts + local_offset, length)


def slices_in(buckets: Iterable[Bucket], rank_of: Callable[[Bucket, int, int], int] | None = None) -> Slices:
    """The slices of the buckets' tensors. For split ones, `rank_of(bucket, part, shard)` names the holder of each."""
    slices = defaultdict(list)
    for own in buckets:
        for part, bucket in enumerate(_of_each_part(own)):
            tensors = {tensor.name: tensor for tensor in bucket.tensors}
            for shard in range(bucket.ranks):
                rank = shard if rank_of is None else rank_of(bucket, part, shard)
                for each in bucket.segments(shard):
                    slices[each.name].append(slice_of(tensors[each.name], rank, each.tensor_offset, each.length))
    return slices


def _of_each_part(bucket: Bucket) -> list[Bucket]:
    """The bucket as each rank along its split has it."""
    parts = 1 if bucket.tensors[0].placement is None else bucket.tensors[0].placement.parts
    return [replace(bucket, tensors=tuple(_part(tensor, index) for tensor in bucket.tensors)) for index in range(parts)]


def _part(tensor: TensorSpec, index: int) -> TensorSpec:
    return tensor if tensor.placement is None else replace(tensor, placement=replace(tensor.placement, index=index))


def assign(costs: Mapping[TensorSpec, float], slices: Slices, ranks: int, replicas: int) -> dict[TensorSpec, Owner]:
    """Gives each tensor to the owner with the least work so far, the costliest first.

    Tensors of one cost and shape then trade places, so that as many as possible go to a rank that holds them already.
    """
    # A heap of the owners, by their work so far.
    loads = [(0.0, Owner(replica, rank)) for replica in range(replicas) for rank in range(ranks)]
    alike = defaultdict(list)
    for tensor, cost in costs.items():
        alike[cost, tensor.shape].append(tensor)
    owners: dict[TensorSpec, Owner] = {}
    for (cost, _), tensors in sorted(alike.items(), reverse=True):
        chosen = []
        for _ in tensors:
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + cost, owner))
            chosen.append(owner)
        owners |= _match(tensors, chosen, slices)
    return owners


def _match(tensors: Sequence[TensorSpec], owners: Sequence[Owner], slices: Slices) -> dict[TensorSpec, Owner]:
    """Pairs tensors with as many owners. The longest slices go first, each to an owner on the rank that holds it."""
    free_on_rank = defaultdict(list)
    for owner in owners:
        free_on_rank[owner.rank].append(owner)
    held = [(each, tensor) for tensor in tensors for each in slices[tensor.name]]
    held.sort(key=lambda pair: -pair[0].length)
    matched: dict[TensorSpec, Owner] = {}
    for each, tensor in held:
        if tensor not in matched and free_on_rank[each.rank]:
            matched[tensor] = free_on_rank[each.rank].pop()
    still_free = itertools.chain.from_iterable(free_on_rank.values())
    return {tensor: matched[tensor] if tensor in matched else next(still_free) for tensor in tensors}


def in_rounds(owners: Mapping[TensorSpec, Owner], limit: int) -> list[Round]:
    """Cuts each owner's tensors into rounds of at most `limit` elements, or of the largest tensor if that is more."""
    limit = max([limit, *(tensor.numel for tensor in owners)])
    rounds: list[Round] = []
    filling: dict[Owner, tuple[int, int]] = {}
    for tensor, owner in owners.items():
        number, filled = filling.get(owner, (0, 0))
        if filled + tensor.numel > limit:
            number += 1
            filled = 0
        filling[owner] = number, filled + tensor.numel
        if number == len(rounds):
            rounds.append({})
        rounds[number].setdefault(owner, []).append(tensor)
    return [dict(sorted(each.items())) for each in rounds]
