"""A run changes only what gacc wrote, and never one of its inputs."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files, staging, written
from gacc.recipes.gpt import GptTask
from tests.cli import gacc_forked, line_recipe, metrics
from tests.launcher.io.own_files import CLASSIFY, GPT, PROMPTS, held, put, refused, succeed, write_data

slow = pytest.mark.slow
TESTS = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()


def test_training_data_with_the_name_of_the_runs_samples_is_refused_and_whole():
    write_data("project/samples.jsonl")
    refused(*GPT, "data.path=project/samples.jsonl", "run.dir=project", naming="project/samples.jsonl")


@pytest.mark.parametrize("name", ["labels.json", "tokenizer/tokenizer.json"])
def test_a_users_labels_and_tokenizer_are_refused_and_whole(name):
    put(f"project/{name}", json.dumps(["liked", "disliked"]).encode())
    refused(*CLASSIFY, "run.dir=project", naming=f"project/{name} is not a file that gacc wrote")


def test_a_folder_with_only_unrelated_files_works():
    names = ["slurm-7.out", "logs/job-7.out", "checkpoints/best.pt", "checkpoints/partial-results/a", "base/notes"]
    mine = [put(f"project/{name}") for name in (*names, "samples.jsonl.partial")]
    write_data("project/rows.jsonl")
    line = [*GPT, *PROMPTS, "data.path=project/rows.jsonl", "run.dir=project", "checkpoint.every=1"]
    succeed(*line, "checkpoint.keep=1")
    succeed("export", "project", "project")
    assert {path.read_bytes() for path in mine} == {b"The user's own.\n"}


@slow
def test_a_users_recipe_called_config_yaml_is_not_a_run():
    put("project/config.yaml", b"# Mine.\ntask: {_target_: gacc.recipes.gpt.GptTask, model: {}, data: {}}\n")
    refused("train", "run.dir=project", naming="project/config.yaml")
    refused(*GPT, "-m", "seed=1,2", f"run.dir={put('sweep/multirun.yaml').parent}", naming="sweep/multirun.yaml")
    refused("submit", *GPT[1:], "run.dir=project", "--dry-run", "--no-plan", naming="project/config.yaml")
    before = held()
    succeed("prepare", *GPT[1:], "run.dir=project")
    succeed("plan", *GPT[1:], "run.dir=project", "--read-data")
    assert held() == before


@slow
def test_a_runs_own_files_are_refused_as_its_inputs():
    succeed(*GPT, *PROMPTS, "run.dir=run")
    Path("data").mkdir()
    Path("data/link.jsonl").symlink_to("../run/samples.jsonl")
    more = ["train", "run.dir=run", "train.steps=4", "checkpoint.allow_new_data=true"]
    for key in "data.path=run/samples.jsonl", "data.eval_path=data", "data.path=r*/samples.jsonl":
        refused(*more, key, naming="run/samples.jsonl, which a run in that folder would change")
    refused(*more, "data.mix={a: {path: data/link.jsonl}}", naming="data.mix.a.path=data/link.jsonl reads")
    refused(*more, "checkpoint.init_from=run/checkpoints/step-2", naming="checkpoint.init_from=null")
    succeed("export", "run", "model")
    for key in "model.pretrained=model", "data.tokenizer=./model/":
        refused(*GPT, key, "run.dir=model", naming="never writes in its inputs")
    shutil.rmtree("run/checkpoints")
    refused(*GPT, "data.tokenizer=run/tokenizer", "run.dir=run", naming="data.tokenizer=run/tokenizer reads")


@slow
@pytest.mark.parametrize(("data", "run"), [("data", "data"), ("data", "data/run"), ("data/**/*.json*", "data/run")])
def test_a_run_inside_its_data_does_not_read_what_gacc_wrote(data, run):
    write_data("data/rows.jsonl")
    succeed(*GPT, "train.steps=4", "run.dir=apart")
    line = [*GPT, *PROMPTS, f"data.path={data}", f"run.dir={run}", "profile.steps=1"]
    line += [] if "*" in data else ["data.cache_dir=data"]
    succeed(*line)
    succeed("export", run, "data/out")
    succeed(*line, "train.steps=4")
    assert metrics(Path(run))[-1]["eval_loss"] == metrics(Path("apart"))[-1]["eval_loss"]


@slow
def test_the_files_of_a_submitted_job_and_weights_and_biases_are_gaccs(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    put("bin/sbatch", b"#!/bin/sh\necho 7\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    succeed("submit", *GPT[1:], "run.dir=run", "--no-plan")
    line = [*GPT, "run.dir=run", "log.wandb=trial"]
    refused(*line, naming=(mine := put("run/wandb/debug.log")))
    mine.unlink()
    assert gacc_forked(*line, cwd=".").status == 0
    assert written.by_gacc(files := staging.files_in(Path("run"))) == set(files)
    shutil.copytree("run", "copy")  # It follows links, as `scp -r` does.
    resumed = gacc_forked("train", "run.dir=copy", "train.steps=3", cwd=".")
    assert resumed.status == 0, resumed.err


@slow
def test_files_that_a_user_puts_into_a_run_stay():
    succeed(*CLASSIFY, "run.dir=run", "checkpoint.keep=1")
    mine = [put("run/checkpoints/step-2/notes.txt"), put("run/samples.jsonl", b'{"text": "mine"}\n')]
    before = held("run/checkpoints")
    succeed("train", "run.dir=run", "train.steps=4")
    assert before.items() <= held("run/checkpoints").items() and mine[1].read_bytes() == b'{"text": "mine"}\n'

    put("run/checkpoints/step-9/model.pt")
    refused("train", "run.dir=run", "train.steps=6", naming="run/checkpoints/step-9")
    shutil.rmtree("run/checkpoints")
    put("run/labels.json", json.dumps(["b", "a"]).encode())
    refused("train", "run.dir=run", naming="run/labels.json")


@slow
def test_a_backup_by_hard_links_and_a_linked_checkpoint_stay_as_they_are():
    succeed(*GPT, *PROMPTS, "run.dir=run", "checkpoint.keep=1")
    shutil.copytree("run", "backup", copy_function=os.link)
    Path("run/checkpoints/step-2").rename("elsewhere")
    Path("run/checkpoints/step-2").symlink_to("../../elsewhere")
    before = held("backup"), held("elsewhere")
    succeed("train", "run.dir=run", "train.steps=4")
    assert (held("backup"), held("elsewhere")) == before
    assert metrics(Path("run"))[-1]["step"] == 4


@slow
def test_reading_a_run_adds_nothing_to_it():
    succeed(*CLASSIFY, "run.dir=run")
    shutil.rmtree("run/tokenizer")
    Path("run/labels.json").unlink()
    before = held("run")
    succeed("eval", "run.dir=run")
    succeed("prepare", "run.dir=run")
    succeed("prepare", *CLASSIFY[1:], "checkpoint.branch_from=run")
    assert held("run") == before


def test_a_task_that_is_built_by_hand_asks_first_too():
    mine = put("project/tokenizer/tokenizer.json")
    task = GptTask({"layers": 1, "hidden": 8}, {"path": "rows.jsonl", "seq_len": 8}, Path("project"))
    with pytest.raises(InputError, match=r"tokenizer\.json is not a file that gacc wrote"):
        task.dataset("train")
    assert staging.files_in(mine.parent) == [mine] and mine.read_bytes() == b"The user's own.\n"


@slow
def test_a_users_task_keeps_its_own_files_under_the_names_of_the_shipped_ones(tmp_path):
    mine = [put("run/labels.json"), put("run/tokenizer/tokenizer.json")]
    for steps in 2, 3:
        assert (
            gacc_forked(*line_recipe(tmp_path / str(steps)), "run.dir=run", f"train.steps={steps}", cwd=".").status == 0
        )
    assert {path.read_bytes() for path in mine} == {b"The user's own.\n"}


def test_the_run_folders_of_the_releases_are_gaccs():
    for run in TESTS / "recipes/rules-1/run", *TESTS.glob("launcher/checkpoint/format-*"):
        assert [path for path in staging.files_in(run) if not run_files.is_ours(run, path)] == []


@slow
def test_a_release_s_run_with_no_checkpoint_starts_again_with_other_settings():
    shutil.copytree(TESTS / "recipes/rules-1/run", "run", ignore=shutil.ignore_patterns("checkpoints"))
    before = Path("run/tokenizer/tokenizer.json").read_bytes()
    succeed(*GPT, "run.dir=run")
    assert Path("run/tokenizer/tokenizer.json").read_bytes() != before


@slow
def test_a_running_job_of_the_first_release_keeps_others_out():
    lock = put("run/.lock", b"process 1 on far")
    hold = f"import fcntl; fcntl.lockf(file := open('{lock}', 'a'), {fcntl.LOCK_EX}); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        refused(*GPT, "run.dir=run", naming="is in use")
        job.communicate(b"\n")


@slow
@pytest.mark.parametrize(
    "start", [CLASSIFY, ["train", "checkpoint.branch_from=trunk", "train.steps=3"]], ids=["new", "branch"]
)
def test_a_run_that_is_killed_at_any_moment_starts_again(start, monkeypatch, tmp_path):
    succeed(*CLASSIFY, "run.dir=trunk")
    states = []

    def copying(function):
        def wrapped(*args, **kwargs):
            if Path("run").exists() and not is_copying and (state := held("run")) not in states:
                is_copying.append(True)
                shutil.copytree("run", f"killed/{len(states)}")
                states.append(state)
                is_copying.clear()
            return function(*args, **kwargs)

        return wrapped

    is_copying = []
    with monkeypatch.context() as patch:
        for name in "replace", "rename", "fsync":
            patch.setattr(os, name, copying(getattr(os, name)))
        succeed(*start, "run.dir=run")
    assert len(states) > 8
    for killed in Path("killed").iterdir():
        succeed(*start, f"run.dir={killed}")
        assert metrics(killed)[-1]["eval_loss"] == metrics(Path("run"))[-1]["eval_loss"]
        assert not list(killed.glob(".gacc-staging-*"))


@slow
def test_files_that_a_crash_left_empty_or_torn_are_still_gaccs():
    succeed(*GPT, *PROMPTS, "run.dir=run")
    for name, size in {"config.yaml": 0, "modules.json": 0, "logs/rank-0.log": 7, "samples.jsonl": 4}.items():
        os.truncate(f"run/{name}", size)
    succeed(*GPT, *PROMPTS, "run.dir=run", "train.steps=3")
    assert json.loads(Path("run/samples.jsonl").read_text())["step"] == 3


@slow
def test_ranks_that_start_at_once_replace_the_files_of_an_earlier_start():
    succeed(*CLASSIFY, "run.dir=run")
    shutil.rmtree("run/checkpoints")
    done = gacc_forked(*CLASSIFY, "run.dir=run", "data.tokenizer=bytes", "launch.nproc=3", "batch.size=3", cwd=".")
    assert done.status == 0, done.err
    run = Path("run")
    assert [path for path in staging.files_in(run) if not run_files.is_ours(run, path)] == []
    assert json.loads(Path("run/tokenizer/settings.json").read_text())["tokenizer"] == "bytes"


@slow
def test_words_and_the_cache_are_not_taken_for_inputs():
    succeed(*GPT, "data.tokenizer=bytes", "run.dir=bytes", "data.cache_dir=scratch")
    Path("scratch/best").symlink_to("../bytes/checkpoints/step-2")
    succeed("train", "run.dir=bytes", "train.steps=3")
    succeed(*CLASSIFY, "task.objective=single_label", "run.dir=run")
    for _ in range(2):
        succeed("export", "bytes", "bytes")
        succeed("export", "run", "single_label")
