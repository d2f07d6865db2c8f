"""`checkpoint.branch_from`, and making a WSD run longer."""

import json
import shutil

import pytest
import torch

from gacc.launcher.errors import InputError
from tests.cli import gacc_forked, gacc_here, line_recipe, metrics
from tests.launcher.checkpoint.runs import go, go_each, log, names, rows, saved

TRUNK = {"task.dropout": 0.3, "task.held_out": 3, "data.shuffle": True, "optimizer": "muon", "scaler": "dynamic"}
TRUNK |= {"scaler.growth_interval": 3, "schedule": "wsd", "schedule.warmup_steps": 2, "schedule.decay_steps": 2}
TRUNK |= {"train.steps": 10, "checkpoint.every": 2, "checkpoint.keep": None, "eval.every": 2}
COOL = {"train.steps": 7, "schedule.decay_steps": 3}


def snapshot(folder):
    stats = {path: path.stat() for path in (folder, *folder.rglob("*"))}
    return {path: (x.st_size, x.st_mtime_ns, x.st_ctime_ns, x.st_nlink) for path, x in stats.items()}


def at(trunk, step):
    return TRUNK | {"checkpoint.branch_from": str(trunk / f"checkpoints/step-{step}")}


def assert_continues(branch, whole, step):
    torch.testing.assert_close(saved(branch), saved(whole), rtol=0, atol=0)
    assert rows(branch) == [row for row in rows(whole) if row["step"] > step]


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    go(2, folder := tmp_path_factory.mktemp("trunk"), TRUNK)
    return folder


def test_a_branch_is_the_run_that_planned_it_from_the_start_and_leaves_the_trunk_alone(trunk, tmp_path):
    before, longer = snapshot(trunk), {"train.steps": 12}
    runs = {"same": at(trunk, 4), "cool": at(trunk, 4) | COOL, "planned": TRUNK | COOL, "longer": at(trunk, 8) | longer}
    go_each(2, [(tmp_path / name, keys) for name, keys in (runs | {"long": TRUNK | longer}).items()])
    assert_continues(tmp_path / "same", trunk, 4)
    assert_continues(tmp_path / "cool", tmp_path / "planned", 4)
    assert_continues(tmp_path / "longer", tmp_path / "long", 8)
    assert [row["lr"] for row in rows(tmp_path / "cool") if "lr" in row] == pytest.approx([1e-3, 2e-3 / 3, 1e-3 / 3])
    origin = json.loads((tmp_path / "cool/branch.json").read_text())
    assert (origin["checkpoint"], origin["step"]) == (str(trunk / "checkpoints/step-4"), 4)
    assert snapshot(trunk) == before


def test_a_branch_needs_its_trunk_only_to_start_and_may_take_another_layout(trunk, tmp_path):
    copy, branch = shutil.copytree(trunk, tmp_path / "copy"), tmp_path / "branch"
    keys = TRUNK | {"checkpoint.branch_from": str(copy), "train.steps": 14, "task.size": 30, "sharding.stage": 3}
    assert go(3, branch, keys).step == 14
    assert "The rate has been falling since update 8" in log(branch)
    expected = rows(branch)
    for folder in (copy, branch / "checkpoints/step-12", branch / "checkpoints/step-14"):  # Killed before any save.
        shutil.rmtree(folder)
    _, other_data = go_each(3, [(branch, keys), (branch, keys | {"task.size": 23, "train.steps": 20})])
    assert rows(branch) == expected and names(branch) == ["step-10", "step-12", "step-14"]
    assert "The data or its order is not that of" in str(other_data)


def test_a_run_in_its_flat_part_is_made_longer_with_the_same_past(trunk, tmp_path):
    flat = TRUNK | {"train.steps": 4, "schedule.decay_steps": 0}
    _, late, _ = go_each(2, [(tmp_path, flat), (tmp_path, TRUNK | {"train.steps": 5}), (tmp_path, TRUNK)])
    assert "would begin after update 3 of 5, and 4 have been made. Set schedule.decay_steps=1" in str(late)
    assert_continues(tmp_path, trunk, 0)
    assert "falling" not in log(tmp_path)


def test_bad_branches_are_named(trunk, tmp_path):
    own = shutil.copytree(trunk, tmp_path / "own")
    cases = {
        "has no fork.ways.0.weight": {},
        "holds no checkpoint": {"checkpoint.branch_from": str(tmp_path)},
        "set train.steps above 4": {"train.steps": 4},
        "Set schedule.decay_steps=2 or fewer": {"train.steps": 6, "schedule.decay_steps": 3},
        "decay_steps=2 does not fit in the run's 2 updates": {"train.steps": None, "train.epochs": 0.1, "batch.size": 1}
        | {"checkpoint.branch_from": None, "task.size": 20},
        "both give weights": {"checkpoint.init_from": str(own)},
        "holds the optimizer state": {"optimizer": "adamw"},
    }
    keys = [at(trunk, 4) | case for case in cases.values()]
    keys[0] = {k: v for k, v in at(trunk, 4).items() if not k.startswith("task.")} | {
        "task._target_": "tests.toys.Branches"
    }
    runs = [(tmp_path / str(number), each) for number, each in enumerate(keys)]
    runs += [(own, at(trunk, 4)), (tmp_path / "2", at(trunk, 6))]
    for words, error in zip([*cases, "holds a run of its own", "holds a branch of"], go_each(1, runs), strict=True):
        assert isinstance(error, InputError) and words in str(error)
    assert names(own) == names(trunk)


@pytest.mark.slow
def test_the_command_takes_the_trunks_config_and_leaves_nothing_after_bad_input(tmp_path):
    trunk = tmp_path / "trunk"
    assert gacc_forked(*line_recipe(tmp_path), "run.dir=trunk", "optimizer.lr=0.3", cwd=tmp_path).status == 0
    before = snapshot(trunk)
    refused = gacc_forked("train", "checkpoint.branch_from=trunk", "run.dir=new/branch", cwd=tmp_path)
    assert refused.status == 2 and not (tmp_path / "new").exists()
    for inside in (trunk, trunk / "inner"):
        line = [*line_recipe(tmp_path / f"for {inside.name}"), f"run.dir={inside}"]
        result = gacc_here(*line, f"checkpoint.branch_from={trunk}/checkpoints/step-2")
        assert result.status == 2 and "a branch never writes in its trunk" in result.err
    sweep = ["train", "-m", "checkpoint.branch_from=trunk,trunk/checkpoints/step-2", "train.steps=3"]
    assert "never writes in its trunk" in gacc_forked(*sweep, "run.dir=trunk", cwd=tmp_path).err
    assert gacc_forked(*sweep, "run.dir=swept", cwd=tmp_path).status == 0
    assert metrics(tmp_path / "swept/1")[0]["step"] == 3
    (mine := tmp_path / "used/pretrained/model.safetensors").parent.mkdir(parents=True)
    mine.write_text("mine")
    refused = gacc_forked("train", "checkpoint.branch_from=trunk", "run.dir=used", "train.steps=3", cwd=tmp_path)
    assert refused.status == 2 and "used/pretrained/model.safetensors is not a file that gacc wrote" in refused.err
    assert [path for path in (tmp_path / "used").rglob("*") if path.is_file()] == [mine]
    for named, note in ((trunk, "after update 2, so train.steps=2 leaves 0"), (trunk / "x", "no checkpoint yet")):
        assert (
            note
            in gacc_here("plan", "--from", trunk / "config.yaml", "run.dir=null", f"checkpoint.branch_from={named}").out
        )
    done = gacc_forked("train", "checkpoint.branch_from=trunk", "train.steps=3", cwd=tmp_path)
    assert done.status == 0 and f"{trunk}/checkpoints/step-2, from update 2" in done.out
    (branch,) = (tmp_path / "runs").iterdir()
    assert [(row["step"], row["lr"]) for row in metrics(branch) if "lr" in row] == [(3, 0.3)]
    assert snapshot(trunk) == before
