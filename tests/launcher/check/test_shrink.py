import pytest

from gacc.launcher.check.shrink import shrink
from gacc.launcher.errors import InputError
from tests.ranks import configure

CLUSTER = {"device": "cuda", "slurm.nodes": 16, "slurm.gpus_per_node": 8, "batch.size": 65536}


@pytest.mark.parametrize(
    ("keys", "gpus", "expected"),
    [
        ({"device": "auto"}, 0, ("cpu", 2, "auto")),
        ({"device": "auto"}, 1, ("cuda", 1, "auto")),
        ({"device": "cpu", "launch.nproc": 3}, 0, ("cpu", 3, "auto")),
        ({"device": "cpu", "pipeline.stages": 2}, 0, ("cpu", 4, "auto")),
        (CLUSTER, 0, ("cpu", 4, "auto")),
        (CLUSTER, 1, ("cpu", 4, "auto")),
        (CLUSTER, 2, ("cuda", 2, "auto")),
        (CLUSTER | {"groups.hierarchical": True}, 0, ("cpu", 4, 2)),
        (CLUSTER | {"sharding.group_size": 128}, 0, ("cpu", 4, 4)),
        (CLUSTER | {"sharding.group_size": 1}, 0, ("cpu", 4, 1)),
        (CLUSTER | {"pipeline.stages": 4}, 0, ("cpu", 8, "auto")),
    ],
)
def test_the_layout_survives_on_few_ranks(keys, gpus, expected):
    config = configure(keys | {"sharding.stage": 2, "groups.reduce": 3})
    small = shrink(config, gpus).config
    assert (small.device, small.launch.nproc, small.sharding.group_size) == expected
    assert (small.sharding.stage, small.groups, small.pipeline) == (2, config.groups, config.pipeline)


def test_it_says_what_it_changed():
    small, changes = shrink(configure(CLUSTER | {"run.dir": "runs/mine"}), 0, most_ranks=2)
    assert {"batch.size 65536 -> 9", "ranks 128 -> 2", "GPUs -> CPU"} <= set(changes)
    assert small.run.dir is None


def test_a_layout_that_the_real_job_refuses_is_refused():
    with pytest.raises(InputError, match="does not divide"):
        shrink(configure(CLUSTER | {"sharding.group_size": 3}), 0)


@pytest.mark.parametrize(
    ("asked", "kept", "ranks"),
    [((8, 1, 1), (2, 1, 1), 4), ((4, 8, 1), (2, 2, 1), 8), ((1, 1, 16), (1, 1, 2), 4), ((1, 4, 1), (1, 4, 1), 8)],
)
def test_each_parallel_axis_survives(asked, kept, ranks):
    keys = {f"parallel.{axis}": size for axis, size in zip(("context", "tensor", "expert"), asked, strict=True)}
    small = shrink(configure(CLUSTER | keys), 0).config
    assert (tuple(size for _, size in small.parallel), small.launch.nproc) == (kept, ranks)
