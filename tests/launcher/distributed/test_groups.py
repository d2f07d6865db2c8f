import functools

import pytest
import torch.distributed as dist
from torch import nn

from gacc.launcher.assembly.job import build_job
from gacc.launcher.errors import InputError
from tests import spies
from tests.ranks import on_ranks, train, train_all
from tests.toys import Awkward


@pytest.mark.parametrize(("groups", "stage"), [(1, 2), (2, 1), (4, 2), (2, 3)])
def test_all_ranks_issue_the_same_collectives_whatever_the_delays_and_branches(groups, stage):
    keys = {"task._target_": "tests.toys.Branches", "task.right": False, "accumulation.steps": 2, "train.steps": 2}
    keys |= {"groups.broadcast": groups, "groups.reduce": groups, "sharding.stage": stage}
    first, *others = train_all(3, keys, functools.partial(spies.collectives, delay=0.01))
    assert all(other.seen == first.seen for other in others)
    for operation in ("all_gather", "reduce_scatter"):
        turns = [call[0] for call in first.seen if call[1] == operation]
        assert len(set(turns if stage == 3 else turns[:groups])) == len(set(turns)) == groups


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_with_hierarchy_only_a_slice_crosses_between_the_nodes(stage):
    keys = {"sharding.stage": stage, "groups.hierarchical": True, "bucket.size_mb": 100, "train.steps": 1}
    calls = spies.gradient_reductions(train(4, keys, spies.collectives, per_node=2).seen)
    inside, across = ([call for call in calls if call[1] == kind] for kind in ("reduce_scatter", "all_reduce"))
    assert [call[2] // 2 for call in inside] == [call[2] for call in across] != []
    assert inside[0][0] != across[0][0]


def test_more_groups_than_buckets_are_lowered_with_a_warning():
    result = train(2, {"groups.broadcast": 5, "groups.reduce": 9, "bucket.size_mb": 100, "train.steps": 1})
    assert result.warnings == [
        "groups.reduce=9 is lowered to 2, the number of buckets",
        "groups.broadcast=5 is lowered to 2, the number of buckets",
    ]


def test_a_group_size_that_does_not_divide_the_ranks_is_refused():
    assert "Valid: auto, 1, 3" in train(3, {"sharding.group_size": 2}, fails=True).error


class Uneven(Awkward):
    def model(self):
        model = super().model()
        model.never = nn.Linear(7, 2 + dist.get_rank())
        return model


def test_ranks_with_different_models_fail_at_the_start():
    error = train(2, {"task._target_": f"{__name__}.Uneven"}, fails=True).error
    assert "never.weight is (2, 7) torch.float32 on rank 0 and (3, 7) torch.float32 on rank 1" in error


def with_own_seed(config, world):
    with pytest.raises(InputError) as caught:
        build_job(config.model_copy(update={"seed": world.rank}), world)
    return str(caught.value)


def test_ranks_with_different_configs_fail_at_the_start():
    assert all("seed is 0 on rank 0 and 1 on rank 1" in error for error in on_ranks(2, with_own_seed, {}))
