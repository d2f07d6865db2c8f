import math

import pytest

from tests.ranks import train


def spread(*values):
    """One value in each rank's shard: shards are 64 elements long."""
    return [x for value in values for x in (float(value), *[0.0] * 63)]


def given(weights, *gradients):
    samples = [[1, 0.0, gradient] for gradient in gradients]
    keys = {"task._target_": "tests.toys.Given", "task.weights": weights, "task.samples": samples}
    return keys | {"batch.size": len(samples), "train.steps": 1, "optimizer": "sgd", "optimizer.lr": 1.0}


@pytest.mark.parametrize(("ranks", "keys"), [(2, {}), (2, {"sharding.stage": 0}), (4, {"sharding.group_size": 2})])
def test_the_norm_spans_shards_and_counts_replicas_once(ranks, keys):
    result = train(ranks, given(spread(0, 0), spread(3, 4)) | {"scaler": "static", "scaler.scale": 1024} | keys)
    assert result.column("grad_norm") == [5]
    assert result.weights["w"].tolist() == pytest.approx(spread(-0.6, -0.8))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_lamb_takes_its_ratio_over_the_whole_tensor(backend):
    """w = [3, 4, 0, 12] with g = 1, where two of the four lie in each rank's shard: the ratio is 13 / 2."""

    def halves(a, b, c, d):
        return [a, b, *[0.0] * 62, c, d]

    keys = given(halves(3.0, 4.0, 0.0, 12.0), halves(1.0, 1.0, 1.0, 1.0))
    keys |= {"optimizer": "lamb", "optimizer.lr": 0.1, "optimizer.weight_decay": 0, "clip.max_norm": None}
    weights = train(2, keys | {"ops.backend": backend}).weights["w"]
    assert weights.tolist() == pytest.approx(halves(2.35, 3.35, -0.65, 11.35))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("stage", [0, 1])
def test_before_the_reduction_each_rank_clips_its_own_gradient(stage, backend):
    keys = given([0.0, 0.0], [3.0, 4.0], [0.5, 0.0]) | {"scaler": "static", "scaler.scale": 1024}
    result = train(2, keys | {"clip.after_reduce": False, "sharding.stage": stage, "ops.backend": backend})
    assert result.weights["w"].tolist() == pytest.approx([-(0.6 + 0.5) / 2, -0.8 / 2])
    assert result.column("grad_norm") == pytest.approx([math.sqrt((25 + 0.25) / 2)])
