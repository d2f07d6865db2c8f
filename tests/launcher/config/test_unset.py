import sys

import pytest
import yaml

from gacc.launcher.config import load, unset
from gacc.launcher.config.compose import Composer
from tests.cli import gacc_here

MINE = "# @package _global_\ndefaults: [bert, _self_]\nactivation_checkpointing: false\nsharding: {stage: 1}\n"


@pytest.fixture
def compose(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(MINE)

    def compose(*overrides, base=None):
        composer = Composer([str(tmp_path)], base and str(base))
        return composer.validate(composer.compose(overrides))

    return compose


def test_the_command_line_and_the_users_files_set_keys_and_shipped_files_do_not(compose):
    config = compose("+recipe=mine", "cuda_graphs=false", "offload={optimizer:false}")
    assert unset.pinned(config) == {"activation_checkpointing", "sharding.stage", "cuda_graphs", "offload.optimizer"}
    assert config.accumulation.micro_batch == 128


def test_a_saved_config_keeps_the_record_and_an_edit_is_the_users(compose, tmp_path):
    path = tmp_path / "config.yaml"
    config = unset.choose(compose("+recipe=bert", "sharding.stage=1"), {"accumulation.micro_batch": 4})
    load.write(config, path)
    resumed = compose("offload.optimizer=false", base=path)
    assert unset.pinned(resumed) == {"sharding.stage", "offload.optimizer"}
    assert resumed.accumulation.micro_batch == 4

    tree = yaml.safe_load(path.read_text())
    tree["accumulation"]["micro_batch"] = 2
    path.write_text(yaml.safe_dump(tree))
    assert unset.pinned(compose(base=path)) == {"sharding.stage", "accumulation.micro_batch"}


def test_a_config_with_no_record_leaves_only_the_keys_that_it_lacks(compose, tmp_path):
    tree = yaml.safe_load(gacc_here("train", "+recipe=bert", "--cfg", "job").out)
    del tree["offload"]
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(tree))
    assert compose(base=tmp_path / "old.yaml").unset.keys() == {"offload.optimizer", "offload.activations"}
