"""Overrides on top of the config that a run folder keeps."""

import sys

import pytest

from gacc.launcher.config import load
from gacc.launcher.config.compose import Composer
from gacc.launcher.errors import InputError


def composed(*overrides):
    composer = Composer()
    return composer.validate(composer.compose(overrides))


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    config = composed("recipe=bert", "scaler=static", "run.dir=.", r"data.path=a\${b}", "slurm.time=12:00:00")
    load.write(config, tmp_path / "config.yaml")
    return config


def test_the_folder_alone_gives_its_config(first):
    assert composed("run.dir=.") == first


def test_overrides_apply_and_reach_the_task(first):
    config = composed("run.dir=.", "train.epochs=2", "data.seq_len=32", "optimizer=sgd", "model=bert_large")
    assert (config.train.steps, config.train.epochs, config.schedule) == (None, 2, first.schedule)
    assert (config.task.data["seq_len"], config.task.data["path"]) == (32, "a${b}")
    assert config.task.model["layers"] == 24
    assert "betas" not in load.to_dict(config.optimizer)


def test_a_recipe_or_task_sets_the_saved_config_aside(first):
    assert composed("run.dir=.", "recipe=bert").data.path is None
    assert composed("run.dir=.", "task._target_=a.B").train.steps is None


def test_a_folder_with_no_run_is_refused(first):
    with pytest.raises(InputError, match="holds no run"):
        composed("run.dir=nowhere")


@pytest.mark.parametrize("text", ["5", "[5]", "null", "{"])
def test_a_broken_list_of_modules_is_passed_over(first, tmp_path, text):
    (tmp_path / "modules.json").write_text(text)
    assert composed("run.dir=.") == first


def test_the_home_of_an_unknown_user_is_an_ordinary_name(first):
    with pytest.raises(InputError, match="holds no run"):
        composed("run.dir=~no-such-user/run")
