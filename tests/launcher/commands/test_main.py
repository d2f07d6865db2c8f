import sys

import pytest
import yaml

from gacc.launcher.config import keys
from tests.cli import gacc, gacc_here, line_recipe


def test_questions_and_config_errors_import_no_torch(tmp_path):
    script = """
import sys
from gacc.launcher.commands.main import main
lines = ["--help", "train --help", "recipes", "train +recipe=bert --cfg job", "train +recipe=bert seed=x",
         "train +recipe=bert launch.nproc=3 sharding.group_size=2"]
assert [main(line.split()) for line in lines] == [0, 0, 0, 0, 2, 2]
assert "torch" not in sys.modules
"""
    result = gacc(cwd=tmp_path, command=[sys.executable, "-c", script])
    assert result.status == 0, result.err
    assert not list(tmp_path.iterdir())


def test_cfg_shows_every_key_with_no_recipe():
    tree = yaml.safe_load(gacc_here("train", "model=bert_tiny", "--cfg", "job").out)
    assert tree["logger"] is None  # Like the task, it has no keys until a class is named.
    for name, owner, _ in keys.walk():
        section, _, key = name.rpartition(".")
        node = tree.get(section, {}) if section else tree
        if section not in ("task", "logger", "data.mix.NAME", "callbacks.NAME") and keys.default_target(owner) in (
            None,
            node.get("_target_"),
        ):
            assert key in node


def test_help_describes_every_key():
    out = gacc_here("train", "--help").out
    assert all(f"  {name}" in out and field.description in out for name, _, field in keys.walk())
    assert "optimizer.eps=1e-06  (Lamb)" in out


def test_flags_stand_anywhere_and_recipe_needs_no_plus():
    usual = gacc_here("train", "+recipe=bert", "seed=1", "--cfg", "job", "--resolve")
    assert yaml.safe_load(usual.out)["task"]["model"]["layers"] == 2
    assert gacc_here("--resolve", "train", "recipe=bert", "--cfg", "job", "seed=1") == usual


def test_a_replaced_group_is_reported():
    result = gacc_here("train", "+recipe=bert", "optimizer=sgd", "--cfg", "job", "-p", "optimizer")
    assert "optimizer=sgd replaces what recipe/bert sets: optimizer.lr" in result.err
    assert "betas" not in yaml.safe_load(result.out)


def test_info_shows_the_defaults_list(tmp_path):
    result = gacc("train", "recipe=bert", "--info", "defaults", cwd=tmp_path)
    assert "optimizer/lamb" in result.out


def test_recipes_lists_shipped_and_own(tmp_path):
    line_recipe(tmp_path)
    out = gacc_here("recipes", "--config-dir", tmp_path / "mine").out
    assert all(text in out for text in ("+recipe=bert", "+recipe=line", "A straight line", "optimizer=lamb"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean `gacc train`?"),
        ("train", "No task is set"),
        ("train recipe=brt", "Did you mean bert?"),
        ("train --steps 3", "key=value"),
        ("train --config-dir nowhere", "not a folder"),
        ("train --resolve", "--cfg job"),
        ("train recipe=bert device=a[/bold]", "[/bold]"),
    ],
)
def test_bad_input_is_one_short_message(line, message):
    result = gacc_here(*line.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
