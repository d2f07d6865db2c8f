import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gacc.launcher.strategies.accumulation import EvenSplit
from tests.ranks import train
from tests.reference import assert_same_run, reference


@given(st.integers(1, 500), st.integers(1, 20), st.integers(1, 40))
def test_auto_takes_the_fewest_micro_batches_that_fit(samples, ranks, limit):
    sizes = EvenSplit("auto", limit).split(samples, ranks)
    assert sum(map(sum, sizes)) == samples
    assert max(map(max, sizes)) <= limit
    assert (len(sizes[0]) - 1) * limit * ranks < samples


@pytest.mark.parametrize(("ranks", "steps"), [(1, 2), (2, 1)])
def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches(ranks, steps):
    keys = {
        "task._target_": "tests.toys.Given",
        "task.weights": [0.0],
        "task.samples": [[1, 4.0, [4.0]], [3, 2.0, [2.0]]],
    }
    (row,) = train(ranks, keys | {"batch.size": 2, "accumulation.steps": steps, "train.steps": 1}).rows
    assert (row["loss"], row["grad_norm"], row["terms"], row["samples"]) == (2.5, 2.5, 4, 2)


@pytest.mark.parametrize(("ranks", "steps", "scale"), [(1, 1, 1), (2, 3, 1024), (3, 2, 0.5)])
def test_zero_logits_log_the_same_loss_and_the_schedule_counts_updates(ranks, steps, scale):
    keys = {"task._target_": "tests.toys.ZeroLogits", "accumulation.steps": steps, "train.steps": 100}
    result = train(
        ranks, keys | {"scaler": "static", "scaler.scale": scale, "schedule": "linear", "optimizer.lr": 1e-3}
    )
    assert result.column("loss")[0] == pytest.approx(math.log(256)) == pytest.approx(5.5452, abs=1e-4)
    assert result.column("lr")[50] == pytest.approx(5e-4)
    assert result.column("step") == list(range(1, 101))


def test_one_rank_without_labels_and_then_all_of_them():
    keys = {"task.unlabelled": [0, 1, 4, 5, 6, 7], "batch.size": 4, "train.steps": 2, "optimizer.eps": 1e-4}
    result = train(2, keys)
    assert_same_run(result, reference(keys))
    assert result.column("skipped") == [False, True, False]
    assert result.warnings == ["This update has no loss terms on any rank, so nothing changes."]


def test_a_task_that_never_has_labels_stops():
    assert "count was 0" in train(1, {"task.size": 2, "task.unlabelled": [0, 1]}, fails=True).error


def test_batch_size_auto_and_epochs():
    keys = {"batch.size": "auto", "accumulation.micro_batch": 2, "accumulation.steps": 3, "train.steps": None}
    result = train(2, keys | {"train.epochs": 2})
    assert result.column("samples") == [12] * 4
    assert result.summary["batch"] == "12 samples = 2 ranks x 3 micro-batches x 2"
