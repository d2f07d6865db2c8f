import math
import sys

import pytest
from hydra._internal.hydra import Hydra

from gacc.launcher.commands import sweep
from gacc.launcher.report.records import Outcome
from tests.cli import gacc, gacc_forked, gacc_here, line_recipe, metrics, read_config


@pytest.mark.slow
def test_a_sweep_of_two_ranks_survives_a_failed_trial(tmp_path):
    line = ["-m", "optimizer.lr=1e-3,-1,1e-4", "launch.nproc=2", "run.dir=a [b]=é"]
    result = gacc(*line_recipe(tmp_path), *line, cwd=tmp_path)
    assert result.status == 1, result.err
    assert "optimizer.lr cannot be -1" in result.err
    assert {path.name for path in tmp_path.iterdir()} == {"mine", "a [b]=é"}
    table = result.out.splitlines()[-3:]
    assert [row.split()[2] for row in table] == ["finished", "unfinished", "finished"]
    assert table[1].endswith("failed") and "gacc export" not in result.out
    for number, lr in ((0, 1e-3), (2, 1e-4)):
        trial = tmp_path / "a [b]=é" / str(number)
        config = read_config(trial / "config.yaml")
        assert (config.optimizer.lr, config.launch.nproc) == (lr, 2)
        assert f"{metrics(trial)[-1]['eval_loss']:.4f}" in table[number]


def test_the_sweeper_gets_each_trials_eval_loss(tmp_path, monkeypatch):
    returned = []
    multirun = Hydra.multirun

    def launch(config, *_, **__):
        if config.seed == 2:
            raise RuntimeError("planted")
        return Outcome(step=1, scores={"eval_loss": config.seed + config.optimizer.eps})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sweep, "launch_training", launch)
    monkeypatch.setattr(Hydra, "multirun", lambda *args: returned.extend(multirun(*args)[0]))
    result = gacc_here("train", "-m", "recipe=bert", "optimizer=adamw,lamb", "seed=range(1,3)")
    assert [job.return_value for job in returned] == [1 + 1e-8, math.inf, 1 + 1e-6, math.inf]
    assert result.status == 1
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


def test_a_sweep_with_no_trials_is_refused(tmp_path):
    result = gacc_forked("train", "-m", "recipe=bert", "seed=range(1,1)", cwd=tmp_path)
    assert (result.status, "has no trials" in result.err) == (2, True), result.err
