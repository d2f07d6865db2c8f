import re
from pathlib import Path

import pytest

from gacc.launcher.config import keys, load, schema
from gacc.launcher.config.checks import check_ranks
from gacc.launcher.errors import InputError
from tests.cli import read_config

TASK = {"task": {"_target_": "mine.Task"}}
LAMB = {"_target_": "gacc.ops.optimizers.Lamb"}
COSINE = {"_target_": "gacc.launcher.strategies.schedule.Cosine"}


def test_a_slot_takes_the_class_that_its_target_names():
    config = load.from_dict(TASK | {"optimizer": LAMB, "schedule": COSINE, "scaler": {"scale": 8}})
    assert (type(config.optimizer), type(config.schedule)) == (schema.Lamb, schema.Cosine)
    assert type(config.scaler) is schema.AutoScaler


def test_a_foreign_slot_keeps_its_own_keys():
    optimizer = load.from_dict(TASK | {"optimizer": {"_target_": "mine.Lion", "gamma": 3}}).optimizer
    assert (type(optimizer), optimizer.model_extra) == (schema.Optimizer, {"gamma": 3})


def test_a_saved_config_reads_back_equal(tmp_path):
    task = {
        "_target_": "mine.Task",
        "texts": ["${seed}", "???", "1e5", "12:00:00", "é\n"],
        "_inherited_": ["a"],
    }
    config = load.from_dict({"task": task, "optimizer": LAMB, "model": {}, "data": {"path": "${x}/a b"}})
    load.write(config, tmp_path / "config.yaml")
    assert read_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"task": None}, "+recipe=bert"),
        ({"task": {"size": 1}}, "task._target_ is not set"),
        ({"lr": 1}, "Did you mean optimizer.lr?"),
        ({"optimizer": {"momentum": 0.9}}, "have it: Muon, Sgd"),
        ({"optimizer": "lamb"}, "optimizer is a section"),
        ({"clip": None}, "clip.max_norm"),
        ({"train": {"steps": True}}, "train.steps cannot be true"),
        ({"sharding": {"stage": True}}, "Valid: 0, 1, 2, 3"),
        ({"optimizer": {"betas": [False, 0.9]}}, "a list of 2, each a number >= 0 and < 1"),
        ({"optimizer": {"lr": float("nan")}}, "optimizer.lr cannot be nan"),
        ({"batch": {"size": 0}}, "a whole number >= 1 and <= 10000000, or auto"),
        ({"train": {"steps": 1, "epochs": 1}}, "both set"),
        ({"model": {"hidden": 8, "heads": 3}}, "Valid: 1, 2, 4, 8"),
        ({"scaler": {"scale": 0.5}}, "scaler.min_scale=1"),
        ({"schedule": COSINE | {"min_lr": 1}}, "above optimizer.lr"),
        ({"clip": {"after_reduce": False, "max_norm": None}}, "Set clip.max_norm"),
        ({"clip": {"after_reduce": False}, "sharding": {"stage": 2}}, "stage 0 or 1"),
    ],
)
def test_bad_values_are_named(tree, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load.from_dict(TASK | tree)


def test_the_sharding_group_divides_the_ranks():
    config = load.from_dict(TASK | {"sharding": {"group_size": 4}})
    check_ranks(config, 8)
    with pytest.raises(InputError, match="Valid: auto, 1, 2, 3, 6"):
        check_ranks(config, 6)


def test_accumulation_steps_win_unless_both_keys_were_typed():
    config = load.from_dict(TASK | {"accumulation": {"steps": 2, "micro_batch": 4}})
    both = {"accumulation.steps", "accumulation.micro_batch"}
    check_ranks(config, 2, {"accumulation.steps"})
    check_ranks(config, 4, both)
    with pytest.raises(InputError, match=r"= 16 samples, fewer than batch\.size=32"):
        check_ranks(config, 2, both)


def test_every_shipped_choice_has_a_group_file():
    conf = Path(__file__).parents[3] / "conf"
    for group in ("optimizer", "schedule", "scaler"):
        in_files = {path.read_text().split("_target_:")[1].strip() for path in (conf / group).glob("*.yaml")}
        family = keys.family(keys.section(keys.fields(schema.Config)[group]))
        assert in_files == set(map(keys.default_target, family)) - {None}
