"""Selective recomputing and offloaded activations give the run of a plain loop."""

import pytest
import torch

from tests.launcher.checkpoint.runs import go_each, saved
from tests.ranks import train_each
from tests.reference import assert_same_run, reference

SELECTIVE = {"activation_checkpointing": "selective"}
PARKED = {"offload.activations": True}
SETTINGS = [SELECTIVE, PARKED, SELECTIVE | PARKED]
RUN = {"optimizer": "sgd", "optimizer.lr": 0.1, "clip.max_norm": 0.5, "accumulation.steps": 3, "train.steps": 3}
LAYOUTS = [
    {"sharding.stage": 0, "scaler": "static"},
    {"sharding.stage": 1, "scaler": "dynamic"},
    {"sharding.stage": 2, "bucket.direct": False},
    {"sharding.stage": 3, "scaler": "dynamic"},
    {"pipeline.stages": 2, "scaler": "static"},
    {"pipeline.stages": 2, "pipeline.schedule": "gpipe"},
]


def test_both_on_one_rank_and_in_the_summary():
    (result,) = train_each(1, [RUN | SELECTIVE | PARKED])
    assert_same_run(result, reference(RUN), 1e-5)
    assert "selective" in result.summary["activations"] and "host memory" in result.summary["activations"]


@pytest.mark.slow
def test_every_layout_with_and_without_dropout():
    runs = [RUN | layout | setting for layout in LAYOUTS for setting in SETTINGS]
    dropping = {"task.dropout": 0.3}
    plain, *results = train_each(2, [RUN | dropping, *runs, *(keys | dropping for keys in runs)])
    expected = reference(RUN)
    for index, result in enumerate(results):
        print(runs[index % len(runs)])
        assert_same_run(result, expected if index < len(runs) else plain, 1e-5)


@pytest.mark.slow
def test_awkward_losses():
    tasks = [{"task._target_": f"tests.toys.{name}"} for name in ("Penalty", "SharedLayer", "Hooked", "NestedBackward")]
    runs = [RUN | task | {"accumulation.steps": 1} | setting for task in tasks for setting in SETTINGS]
    for keys, result in zip(runs, train_each(1, runs), strict=True):
        assert_same_run(result, reference(keys), 1e-5)


@pytest.mark.slow
def test_a_resume_may_switch_them(tmp_path):
    keys = RUN | {"task.dropout": 0.3, "optimizer": "adamw", "optimizer.lr": 0.01, "train.steps": 4}
    parts = [keys | setting | {"train.steps": steps} for steps, setting in enumerate([*SETTINGS, {}], 1)]
    go_each(2, [(tmp_path / "whole", keys), *((tmp_path / "parts", part) for part in parts)])
    torch.testing.assert_close(saved(tmp_path / "parts"), saved(tmp_path / "whole"), rtol=0, atol=0)
