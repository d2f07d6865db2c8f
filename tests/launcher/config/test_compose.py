import re
import sys
from pathlib import Path

import pytest

from gacc.launcher.config import schema
from gacc.launcher.config.compose import Composer
from gacc.launcher.errors import InputError

HEADER = "# @package _global_\n"
OWN = HEADER + "task: {_target_: mine.Task}\n"


@pytest.fixture
def compose(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def compose(*overrides, recipe=None):
        if recipe is not None:
            (tmp_path / "recipe").mkdir(exist_ok=True)
            (tmp_path / "recipe/own.yaml").write_bytes(recipe.encode() if isinstance(recipe, str) else recipe)
        composer = Composer([str(tmp_path)])
        chosen = "+recipe=bert" if recipe is None else "recipe=own"
        return composer.validate(composer.compose([chosen, *overrides]))

    return compose


def test_a_recipe_needs_only_a_task(compose):
    assert compose(recipe=OWN) == schema.Config(task=schema.Slot(_target_="mine.Task"))


def test_a_group_on_the_command_line_replaces_the_recipes_values(compose):
    config = compose("model=bert_large", "optimizer=sgd", "optimizer.momentum=0.5")
    assert config.model.layers == config.task.model_extra["model"]["layers"] == 24
    assert config.optimizer == schema.Sgd(momentum=0.5)


@pytest.mark.parametrize("keyword", ["", "override "])
def test_a_recipe_chooses_groups_with_or_without_the_keyword(compose, keyword):
    config = compose(recipe=OWN + f"defaults:\n  - {keyword}/optimizer: lamb\n  - _self_\noptimizer: {{lr: 2}}")
    assert config.optimizer == schema.Lamb(lr=2)


def test_a_recipe_builds_on_another(compose):
    config = compose(recipe=HEADER + "defaults: [bert, _self_]\ntrain: {epochs: 2}")
    assert (config.train.steps, config.train.epochs, type(config.optimizer)) == (None, 2, schema.Lamb)


def test_the_task_sees_checked_values(compose):
    config = compose("train.steps=1e5", "model.layers=1e1", "+seed=3", "run.dir=runs/${seed}")
    assert (config.train.steps, config.run.dir) == (100000, "runs/3")
    assert repr(config.task.model_extra["model"]["layers"]) == "10"


def test_epochs_on_the_command_line_replace_the_recipes_steps(compose):
    assert compose("train.epochs=3").train == schema.Train(epochs=3)


@pytest.mark.parametrize("path", ["~/a=b c/[é] (1),2.txt", "007", "[x]", "it's", "true", "a\\b\\", "x#1;$y"])
def test_a_path_works_as_typed(compose, path):
    config = compose(f"data.path={path}")
    expected = path.replace("~", str(Path.home()))
    assert config.data.path == config.task.model_extra["data"]["path"] == expected


def test_an_escaped_reference_stays_text(compose):
    assert compose("data.path=~/\\${x}").task.model_extra["data"]["path"] == f"{Path.home()}/${{x}}"


def test_yaml_reads_no_base_60_or_octal(compose):
    config = compose(recipe=HEADER + "seed: 010\ntask:\n  _target_: mine.Task\n  time: 12:00:00")
    assert (config.seed, config.task.model_extra) == (10, {"time": "12:00:00"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(compose, encoding):
    text = ("# Café\n" + OWN + "run: {dir: é}\n").replace("\n", "\r\n")
    assert compose(recipe=text.encode(encoding)).run.dir == "é"


def test_a_users_class_need_not_take_the_shipped_recipes_keys(compose):
    config = compose("schedule._target_=mine.Steps", "schedule.every=3", "task._target_=a.B", "model.layers=1")
    assert config.schedule.inherited == ("warmup_steps",)
    assert config.task.inherited == ("data",)


@pytest.mark.parametrize(
    ("overrides", "recipe", "message"),
    [
        (["optimizer.lrr=1"], None, "Did you mean optimizer.lr?"),
        (["+optimizer.lrr=1"], None, "Did you mean optimizer.lr?"),
        ([], OWN + "optimizer: {lrr: 1}", "Did you mean optimizer.lr?"),
        ([], "task: {_target_: mine.Task}", "# @package _global_"),
        ([], OWN + "a: [", "own.yaml, line 3 is not valid YAML"),
        ([], OWN + "seed: 1\nseed: 2", "duplicate key"),
        ([], HEADER + "- 1", "`key: value`"),
        ([], (OWN + "# é").encode("latin-1"), "Save it as UTF-8"),
        ([], OWN + "seed: ???", "seed"),
        (["train.steps=1.5"], None, "train.steps cannot be 1.5"),
        (["train.steps=1", "train.epochs=1"], None, "both set"),
        (["optimizer=lion"], None, "Valid: adamw, lamb, muon, sgd"),
        (["scaler=1024"], None, "no scaler named 1024"),
        (["model=null"], None, "no model named null"),
        (["~clip.max_norm"], None, "key=null"),
        (["optimizer.lr=1,2"], None, "--multirun"),
        (["optimizer.betas=[1,"], None, "key=[a,b]"),
        (["train.steps"], None, "key=value"),
        (["run.dir=${nope}"], None, "run.dir"),
        (["hydra.run.dir=x"], None, "Set run.dir"),
        (["hydra.job.chdir=true"], None, "has no effect"),
        ([], OWN + "optimizer: sgd", "override /optimizer: sgd"),
        ([], OWN + "train.steps: 3", "train: {steps: ...}"),
        (["model.layers=3"], OWN, "model.layers is set, but the task does not use it"),
        (["model=bert_tiny"], OWN, "the task does not use it"),
        (["data.shuffle=false", "data.path=x"], OWN, "data.path is set"),
    ],
)
def test_bad_input_is_named(compose, overrides, recipe, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compose(*overrides, recipe=recipe)


def test_a_users_key_wins_over_a_shipped_recipes_other_one(compose):
    config = compose("schedule.warmup_ratio=0.1", "eval.per_epoch=2")
    assert (config.schedule.warmup_steps, config.eval.every) == (0, None)


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        (["schedule.warmup_ratio=0.1", "schedule.warmup_steps=5"], "warmup_ratio are both set"),
        (["eval.per_epoch=2", "eval.every=5"], "per_epoch are both set"),
        (["data.holdout=0.1", "data.eval_path=other.txt"], "both give evaluation data"),
        (["data.holdout=1.5"], "data.holdout cannot be 1.5"),
        (["log.name=mine"], "in a tracker, and none is on"),
    ],
)
def test_keys_that_could_not_all_take_effect_are_refused(compose, lines, problem):
    with pytest.raises(InputError, match=problem):
        compose(*lines)
