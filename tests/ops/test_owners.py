from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from gacc.ops import muon
from gacc.ops.layout import TensorSpec
from gacc.ops.owners import Owner, Slice, assign, in_rounds


def specs(shapes):
    return [TensorSpec(f"w{index}", shape, torch.float32) for index, shape in enumerate(shapes)]


@given(
    st.lists(st.sampled_from([(4, 4), (2, 9), (9, 2), (16, 8)]), min_size=1, max_size=40),
    st.integers(1, 5),
    st.integers(1, 3),
    st.integers(1, 400),
)
def test_owners_are_balanced_and_rounds_are_bounded(shapes, ranks, replicas, limit):
    costs = {spec: muon.cost(spec.shape) for spec in specs(shapes)}
    slices = {spec.name: [Slice(index % ranks, 0, spec.numel)] for index, spec in enumerate(costs)}
    owners = assign(costs, slices, ranks, replicas)
    loads = Counter({Owner(replica, rank): 0 for replica in range(replicas) for rank in range(ranks)})
    for spec, owner in owners.items():
        loads[owner] += costs[spec]
    assert len(loads) == ranks * replicas
    assert max(loads.values()) - min(loads.values()) <= max(costs.values())
    dealt = [(owner, own) for each in in_rounds(owners, limit) for owner, own in each.items()]
    assert {spec: owner for owner, own in dealt for spec in own} == owners
    assert sum(len(own) for _, own in dealt) == len(costs)
    assert all(sum(spec.numel for spec in own) <= max(limit, *(x.numel for x in costs)) for _, own in dealt)


def test_a_tensor_stays_on_the_rank_that_holds_it_where_the_balance_allows():
    tensors = specs([(4, 4)] * 4)
    slices = {spec.name: [Slice(rank, 0, 16)] for spec, rank in zip(tensors, (1, 1, 1, 0), strict=True)}
    owners = assign(dict.fromkeys(tensors, 1), slices, 2, 1)
    assert [owners[spec].rank for spec in tensors] == [1, 1, 0, 0]
