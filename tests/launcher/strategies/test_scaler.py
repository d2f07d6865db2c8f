import math

import pytest
import torch

from gacc.launcher.strategies.scaler import DynamicScaler
from tests.ranks import train, train_all, train_each
from tests.reference import assert_same_run, reference

EVERYWHERE = pytest.mark.parametrize(("ranks", "backend"), [(1, "torch"), (2, "torch"), (1, "triton"), (2, "triton")])


def given(weights, *samples, **keys):
    task = {"task._target_": "tests.toys.Given", "task.weights": weights, "task.samples": list(samples)}
    return task | {"batch.size": 1} | keys


def scales(scaler, overflows):
    return [scaler.update(bool(overflow)) or scaler.scale for overflow in overflows]


def test_every_key_of_the_dynamic_policy():
    options = {"growth_factor": 4, "backoff_factor": 0.25, "growth_interval": 2, "min_scale": 2, "max_scale": 100}
    assert scales(DynamicScaler(16, **options), [0, 1, 0, 0, 0, 0, 0, 0]) == [16, 4, 4, 16, 16, 64, 64, 100]
    assert scales(DynamicScaler(16, **options), [1, 1, 1]) == [4, 2, 2]
    patient = DynamicScaler(16, growth_interval=2, hysteresis=2)
    assert scales(patient, [1, 0, 1, 1, 0, 0, 1, 1]) == [16, 16, 8, 4, 4, 8, 8, 4]


def test_auto_scales_only_in_fp16():
    runs = train_each(1, [{"precision": p, "scaler.scale": 8, "train.steps": 1} for p in ("fp16", "bf16", "fp32")])
    assert [run.column("loss_scale") for run in runs] == [[8], [1], [1]]
    assert "scaler=auto does not scale in fp32" in runs[2].warnings[0]


@EVERYWHERE
def test_an_infinity_in_attempt_3_of_5_costs_one_update(ranks, backend):
    good = [[1, 1.0, [1.0 + i, -2.0]] for i in range(4)]
    keys = {"schedule": "linear", "optimizer.lr": 0.1, "ops.backend": backend, "clip.max_norm": None}
    runs = [given([1.0, 2.0], *good[:2], [1, 1.0, [math.inf, 0.0]], *good[2:]), given([1.0, 2.0], *good)]
    disturbed, clean = train_each(ranks, [run | keys for run in runs])
    assert disturbed.column("skipped") == [False, False, True, False, False]
    assert disturbed.column("step") == [1, 2, 2, 3, 4]
    assert disturbed.column("lr") == pytest.approx([0.1, 0.075, 0.05, 0.05, 0.025])
    torch.testing.assert_close((disturbed.weights, disturbed.moments), (clean.weights, clean.moments), rtol=0, atol=0)


@EVERYWHERE
@pytest.mark.parametrize(("scaler", "after"), [("dynamic", 4), ("static", 8)])
def test_an_infinity_in_one_shard_makes_every_rank_skip(ranks, backend, scaler, after):
    # Finite until it is scaled, so the loss stays finite.
    keys = given([0.0] * 128, [1, 1.0, [0.0] * 127 + [1e38]], [1, 1.0, [1.0] * 128], scaler=scaler)
    for result in train_all(ranks, keys | {"scaler.scale": 8, "train.steps": 1, "ops.backend": backend}):
        assert result.column("skipped") == [True, False]
        assert result.column("loss_scale") == [8, after]
        assert result.working["w"].isfinite().all()


@EVERYWHERE
def test_a_loss_that_is_always_nan_blames_the_forward_pass(ranks, backend):
    keys = given([0.0], [1, math.nan, [1.0]], scaler="dynamic") | {"scaler.scale": 16, "ops.backend": backend}
    result = train(ranks, keys, fails=True)
    assert result.column("loss_scale") == [16, 8, 4, 2, 1]
    assert "The forward pass is at fault" in result.error


def test_max_skips_counts_only_what_a_smaller_scale_cannot_mend():
    keys = given([0.0], [1, 1.0, [1.0]], scaler="dynamic", precision="fp16") | {"scaler.max_skips": 2, "train.steps": 1}
    keys |= {"task.dtype": "float16", "scaler.scale": 2.0**25}
    assert train(1, keys).column("skipped") == [True] * 10 + [False]
    assert train(1, keys | {"scaler": "static"}, fails=True).column("skipped") == [True] * 2


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_poisoned_batch_is_skipped_at_any_stage(stage):
    keys = {"task._target_": "tests.toys.Poisoned", "task.bad": [12], "optimizer.eps": 1e-4}
    assert_same_run(train(2, keys | {"sharding.stage": stage, "accumulation.steps": 2}), reference(keys))


@pytest.mark.parametrize(("optimizer", "backend"), [("lamb", "triton"), ("adamw", "torch"), ("sgd", "torch")])
def test_in_fp32_a_power_of_two_scale_changes_no_bit(optimizer, backend):
    keys = {"optimizer": optimizer, "ops.backend": backend, "train.steps": 3, "deterministic": True}
    plain, scaled = train_each(2, [keys, keys | {"scaler": "static", "scaler.scale": 2.0**15}])
    assert (scaled.column("loss"), scaled.column("grad_norm")) == (plain.column("loss"), plain.column("grad_norm"))
    torch.testing.assert_close(scaled.weights, plain.weights, rtol=0, atol=0)
