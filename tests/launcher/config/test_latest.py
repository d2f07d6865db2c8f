import json
import shutil
from pathlib import Path

import pytest
import yaml

from gacc.launcher.cluster import folder
from gacc.launcher.config.compose import Composer
from tests.cli import gacc_here, line_recipe, read_config
from tests.run_folders import write_run


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """Two runs, of which `runs/new` is the newest."""
    monkeypatch.chdir(tmp_path)
    write_run("runs/old", {"seed": 1})
    write_run("runs/new", {"seed": 2})


def composed(*words, command="train"):
    """The config that a command line gives, and what it prints on standard error."""
    done = gacc_here(command, *words, "--cfg", "job", "--resolve")
    assert done.status == 0, done.err
    return yaml.safe_load(done.out), done.err


def real(path):
    return str(Path(path).absolute())


@pytest.mark.parametrize("command", ["train", "eval", "plan"])
def test_run_dir_takes_the_newest_run_with_its_config(command):
    config, err = composed("run.dir=latest", command=command)
    assert (config["run"]["dir"], config["seed"], err) == (real("runs/new"), 2, "gacc: latest is runs/new\n")


def test_every_key_that_takes_a_run_gets_the_same_one_with_one_note():
    config, err = composed("recipe=gpt", "checkpoint.init_from=latest/checkpoints/step-2", "data.tokenizer=latest/")
    assert config["checkpoint"]["init_from"] == real("runs/new/checkpoints/step-2")
    assert config["data"]["tokenizer"] == config["task"]["data"]["tokenizer"] == real("runs/new")
    assert err == "gacc: latest is runs/new\n"


@pytest.mark.parametrize(
    "words", [["--from", "latest"], ["--from=latest/config.yaml"], ["checkpoint.branch_from=latest"]]
)
def test_a_new_run_takes_the_config_of_the_newest(words):
    config, _ = composed(*words, "run.dir=runs/b")
    assert (config["seed"], config["run"]["dir"]) == (2, "runs/b")


def test_a_recipe_may_say_latest_and_a_saved_config_means_a_folder():
    Path("recipe").mkdir()
    Path("recipe/on.yaml").write_text("# @package _global_\ntask: {_target_: a.B}\ncheckpoint: {init_from: latest}")
    assert composed("-cd", ".", "recipe=on")[0]["checkpoint"]["init_from"] == real("runs/new")
    write_run("kept", {"checkpoint.init_from": "latest"})
    assert composed("run.dir=kept")[0]["checkpoint"]["init_from"] == "latest"


def test_the_newest_runs_name_stays_text():
    write_run(name := "runs/a,b='${c}' [d]")
    assert composed("recipe=gpt", "checkpoint.init_from=latest")[0]["checkpoint"]["init_from"] == real(name)


def test_a_composer_keeps_its_run_when_another_starts():
    composer, line = Composer(), ["recipe=gpt", "checkpoint.init_from=latest"]
    first = composer.validate(composer.compose(line))
    write_run("runs/newer")
    assert composer.validate(composer.compose(line)) == first


def test_a_sweep_may_name_its_folders_by_what_only_a_trial_knows():
    line = ["recipe=gpt", "run.dir=job/${hydra:job.num}", "checkpoint.init_from=latest", "seed=1,2"]
    assert Composer().compose(line, sweep=True).checkpoint.init_from == real("runs/new")


def test_something_called_latest_wins():
    write_run("latest", {"seed": 3})
    config, err = composed("run.dir=latest")
    assert (config["seed"], config["run"]["dir"], err) == (3, "latest", "")


def test_with_a_task_of_its_own_a_run_is_made_in_a_folder_called_latest():
    for command in "train", "submit":
        config, err = composed("+recipe=gpt", "run.dir=latest", command=command)
        assert config["run"]["dir"] == "latest" and err.count("\n") == 1 and "`gacc train run.dir=latest`" in err
    assert composed("+recipe=gpt", "run.dir=latest", command="eval")[0]["run"]["dir"] == real("runs/new")
    shutil.rmtree("runs")
    for command in "train", "prepare":
        config, err = composed("+recipe=gpt", "run.dir=latest", command=command)
        assert (config["run"]["dir"], err) == ("latest", "")


LINES = ["train recipe=gpt checkpoint.init_from=latest", "train checkpoint.branch_from=latest", "export latest out"]


@pytest.mark.parametrize("line", [*LINES, "train run.dir=latest", "eval --from latest", "compare latest"])
def test_with_no_run_it_is_an_error(line):
    shutil.rmtree("runs")
    done = gacc_here(*line.split())
    assert done.status == 2 and "there is no run there" in done.err and not list(Path().iterdir())


@pytest.mark.parametrize("line", LINES)
def test_an_older_run_is_not_taken_for_its_checkpoint(line):
    write_run("runs/unsaved", saved=False)
    done = gacc_here(*line.split())
    assert done.status == 2 and "latest is runs/unsaved, which has no checkpoint" in done.err


def test_a_run_with_a_damaged_config_is_passed_over_and_named():
    Path("runs/new/config.yaml").write_text("")
    config, err = composed("run.dir=latest")
    assert config["seed"] == 1 and "latest is runs/old, not the damaged runs/new (config.yaml is empty)" in err


@pytest.mark.parametrize(("key", "rest"), [("init_from", ""), ("branch_from", "/checkpoints/step-2")])
def test_the_same_command_again_keeps_the_run_that_it_started_from(key, rest):
    write_run("runs/b", {f"checkpoint.{key}": real(f"runs/old{rest}")})
    shutil.rmtree("runs/old")
    config, err = composed("recipe=gpt", f"checkpoint.{key}=latest{rest}", "run.dir=runs/b")
    assert config["checkpoint"][key] == real(f"runs/old{rest}") and "which runs/b started with" in err


def test_a_run_is_never_its_own_source():
    assert composed("checkpoint.init_from=latest", "run.dir=runs/new")[0]["checkpoint"]["init_from"] == real("runs/old")


def test_from_latest_again_keeps_the_runs_config():
    assert composed("--from", "latest", "run.dir=runs/old")[0]["seed"] == 1


@pytest.mark.parametrize("words", [["run.dir=latest"], ["recipe=gpt", "checkpoint.init_from=latest"]])
def test_a_requeued_job_of_the_users_own_script_does_not_move(monkeypatch, words):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    first, _ = composed(*words)
    composer = Composer()
    with folder.prepare(composer.validate(composer.compose(words))):
        Path(write_run("runs/other"), "config.yaml").touch()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert composed(*words)[0] == first


def test_a_submitted_array_holds_real_paths(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr("gacc.launcher.cluster.sbatch.submit", lambda *args: "7")
    done = gacc_here("submit", "recipe=gpt", "-m", "checkpoint.init_from=null,latest,x", "run.dir=job", "--no-plan")
    assert done.err == "gacc: latest is runs/new\n"
    starts = [read_config(path).checkpoint.init_from for path in sorted(Path("job").rglob("config-*.yaml"))]
    assert starts == [None, real("runs/new"), "x"]


def test_real_runs_are_started_from_resumed_scored_and_exported(tmp_path):
    shutil.rmtree("runs")
    train = line_recipe(tmp_path)
    assert gacc_here(*train, "run.dir=runs/a").status == 0
    for _ in range(2):
        assert gacc_here(*train, "checkpoint.init_from=latest", "run.dir=runs/b").status == 0
        assert read_config(Path("runs/b/config.yaml")).checkpoint.init_from == real("runs/a")
    assert gacc_here("train", "run.dir=latest", "train.steps=3").status == 0
    assert json.loads(gacc_here("eval", "run.dir=latest/checkpoints/step-2", "--json").out)["step"] == 2
    assert "Exported runs/b/checkpoints/step-3" in gacc_here("export", "latest", "out").out
    listed = [(run["folder"], run["status"], run["step"]) for run in json.loads(gacc_here("runs", "--json").out)]
    assert listed == [("runs/b", "finished", 3), ("runs/a", "finished", 2)]
