import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from gacc.launcher.distributed.mesh import DATA, HOLDERS, SHARDS, TOKENS, Mesh
from gacc.launcher.distributed.world import World

AXES = ("pipeline", "replica", "shard", "tensor")


@given(st.tuples(*[st.integers(1, 3)] * 4), st.sets(st.sampled_from(AXES)))
def test_a_group_is_the_ranks_that_agree_on_every_other_axis(sizes, chosen):
    mesh = Mesh(World(torch.device("cpu"), size=math.prod(sizes)), dict(zip(AXES, sizes, strict=True)))
    expected = {}
    for rank, place in enumerate(itertools.product(*map(range, sizes))):
        others = tuple(index for axis, index in zip(AXES, place, strict=True) if axis not in chosen)
        expected.setdefault(others, []).append(rank)
    assert mesh.partition(*chosen) == list(expected.values())


def test_the_ranks_that_exchange_most_are_neighbours_and_a_sharding_group_has_every_expert():
    sizes = {"pipeline": 2, "replica": 2, "shard": 4, "tensor": 2, "context": 4, "expert": 2}
    mesh = Mesh(World(torch.device("cpu"), size=32), sizes)
    assert mesh.partition("tensor")[0] == [0, 1]
    assert mesh.partition(*TOKENS)[0] == mesh.partition(*SHARDS[None])[0] == list(range(8))
    assert mesh.partition("expert")[0] == [0, 2]
    assert mesh.partition(*DATA)[0] == [0, 8]
    assert mesh.partition(*SHARDS["expert"])[0] == [0, 1, 4, 5]
    assert mesh.partition(*HOLDERS["expert"])[0] == [0, 1, 4, 5, 8, 9, 12, 13]
    assert mesh.partition(*HOLDERS["tensor"])[1] == list(range(1, 16, 2))
