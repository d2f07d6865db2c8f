"""Selective recomputing and offloaded activations give the run of a plain loop."""

from unittest import mock

import pytest
import torch

from gacc.launcher.assembly import offload
from gacc.launcher.assembly.job import build_job
from gacc.launcher.cluster import machine
from gacc.launcher.errors import InputError
from gacc.launcher.model.host_pages import SMALL
from tests.launcher.checkpoint.runs import ALONE, go_each, saved
from tests.ranks import configure, train_each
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


def test_a_host_with_too_little_memory_is_refused():
    keys = RUN | PARKED | {"task._target_": "tests.toys.Deferred"}
    with mock.patch.object(offload, "require_host_memory") as check:
        job = build_job(configure(keys), ALONE)
    assert check.call_args.args[1:] == (3 * SMALL, "offload.activations=true")
    with mock.patch.object(machine, "usable_memory", lambda: SMALL):
        with pytest.raises(InputError, match=r"offload.activations=true needs 3.1 MB of host memory"):
            build_job(configure(keys), ALONE)
        with pytest.raises(InputError, match=r"needs 1.0 MB more of host memory for this micro-batch"):
            job.root(next(job.state.train.stream())[0].batch)


@pytest.mark.slow
def test_every_layout_with_and_without_dropout():
    runs = [RUN | layout | setting for layout in LAYOUTS for setting in (SELECTIVE, PARKED)]
    dropping = {"task.dropout": 0.3}
    dropped = [RUN | layout | SELECTIVE | PARKED | dropping for layout in LAYOUTS]
    plain, *results = train_each(2, [RUN | dropping, *runs, *dropped])
    expected = reference(RUN)
    for keys, result in zip(runs + dropped, results, strict=True):
        print(keys)
        assert_same_run(result, plain if keys in dropped else expected, 1e-5)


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
