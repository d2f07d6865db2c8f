import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from gacc.launcher.cluster import folder
from gacc.launcher.config import given
from tests.cli import gacc, gacc_here, read_config
from tests.run_folders import RELEASED, eval_row, train_rows, write_run


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(*args):
    done = gacc_here("runs", "--json", *args)
    assert done.status == 0, done.err
    return {run["folder"]: run for run in json.loads(done.out, parse_constant=pytest.fail)}


def test_a_released_run_is_listed():
    (run,) = listed(RELEASED).values()
    wanted = {"task": "tests.toys.Given", "status": "finished", "step": 2, "steps": 2, "loss": 1.0, "notes": []}
    assert run.items() >= (wanted | {"metric": "eval_loss", "mode": "min", "best": None}).items()


def test_a_task_object_is_known_by_its_class():
    write_run("runs/a", {"task": {"_target_": given.TARGET, "name": "Mine"}})
    assert listed()["runs/a"]["task"] == "Mine"


def test_each_status_newest_first():
    write_run("runs/finished", stopped="at its last update")
    write_run("runs/by-epochs", {"train.steps": None, "train.epochs": 2})
    write_run("runs/killed", {"train.steps": 9}, train_rows([3, 2, None]))
    write_run("runs/unsaved", {"train.steps": None}, train_rows([3]), saved=False)
    write_run("runs/patient", {"train.steps": 9}, stopped="no new best")
    write_run("runs/branch", {"train.steps": 9}, rows=[])
    Path("runs/queued/slurm/1").mkdir(parents=True)
    shutil.copyfile(RELEASED / "config.yaml", "runs/queued/slurm/1/config.yaml")
    assert [(name, run["status"], run["step"], run["steps"], *run["notes"]) for name, run in listed().items()] == [
        ("runs/queued", "submitted", 0, 2),
        ("runs/branch", "unfinished", 2, 9, "resumable from step 2"),
        ("runs/patient", "stopped early", 2, 9, "no new best"),
        ("runs/unsaved", "unfinished", 1, None, "no checkpoint"),
        ("runs/killed", "unfinished", 3, 9, "resumable from step 2"),
        ("runs/by-epochs", "unfinished", 2, 5, "resumable from step 2"),
        ("runs/finished", "finished", 2, 2),
    ]
    header, *rows = gacc_here("runs").out.splitlines()
    assert rows[4].split()[:5] == ["runs/killed", "Given", "unfinished", "3/9", "non-finite"]
    assert {row.index("Given") for row in rows} == {header.index("task")}


def test_the_best_follows_the_runs_own_metric_on_its_present_data():
    rows = [eval_row(n, eval_loss=n, eval_auc=auc) for n, auc in enumerate([0.9, 0.5, None, 0.7, 0.7, float("inf")])]
    write_run("runs/a", {"eval.metric": "eval_auc", "eval.mode": "max"}, rows, scored_from=1)
    write_run("runs/b", rows=[*rows, {"kind": "log", "step": 5, "eval_loss": -1}])
    assert [(run["best"], run["best_step"]) for run in listed().values()] == [(0, 0), (0.7, 3)]
    assert "eval_auc 0.7000" in gacc_here("runs").out


MANIFEST = "checkpoints/step-2/manifest.json"


@pytest.mark.parametrize(
    ("name", "content", "status", "note"),
    [
        ("config.yaml", b"a: [", "damaged", "config.yaml is not valid YAML"),
        ("config.yaml", b"[" * 50_000, "damaged", "config.yaml is not valid YAML"),
        ("config.yaml", bytes(range(256)), "damaged", "config.yaml is not valid YAML"),
        ("config.yaml", b"", "damaged", "config.yaml is empty"),
        ("config.yaml", b"task: 3", "damaged", "config.yaml names no task"),
        ("config.yaml", lambda path: None, "damaged", "config.yaml cannot be read: No such file"),
        ("config.yaml", lambda path: path.symlink_to(path.name), "damaged", "config.yaml cannot be read: Too many"),
        ("config.yaml", os.mkfifo, "damaged", "config.yaml is not a file"),
        ("config.yaml", b"{task: {_target_: a.B}, train: 3, eval: {metric: []}}", "unfinished", "resumable"),
        ("metrics.jsonl", bytes(range(256)), "damaged", "metrics.jsonl has 2 unreadable"),
        ("metrics.jsonl", b'{"kind": "train", "step": 1}\n[]\n', "finished", "metrics.jsonl has 1 unreadable"),
        ("metrics.jsonl", b'{"kind": "train", "st', "finished", "metrics.jsonl ends in a torn row"),
        ("metrics.jsonl", os.mkfifo, "damaged", "metrics.jsonl cannot be read"),
        (MANIFEST, b"{", "damaged", "step-2: manifest.json is not a whole manifest"),
        ("checkpoints/step-2/part-00001.safetensors", b"", "damaged", "step-2: part-00001.safetensors is missing"),
    ],
    ids=lambda value: str(value)[:24] if isinstance(value, str) else "",
)
def test_a_damaged_run_says_what_is_wrong_and_the_others_are_listed(name, content, status, note):
    write_run("runs/sound")
    (path := write_run("runs/bad") / name).unlink()
    content(path) if callable(content) else path.write_bytes(content)
    runs = listed()
    assert (runs["runs/sound"]["status"], runs["runs/bad"]["status"]) == ("finished", status)
    assert runs["runs/bad"]["notes"][0].startswith(note)
    assert note in gacc_here("runs").out and note in gacc_here("compare", "runs/sound", "runs/bad").out


def test_a_folder_that_cannot_be_read_has_a_row(monkeypatch):
    def scandir(path, real=os.scandir):
        if Path(path).name == "private" or Path(path).match("half/checkpoints"):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path)

    write_run("runs/private")
    (write_run("runs/half") / "private").mkdir()
    Path("runs/loop").symlink_to("loop")
    monkeypatch.setattr(os, "scandir", scandir)  # The tests may run as root.
    notes = {name: (run["status"], *run["notes"]) for name, run in listed().items()}
    assert notes == {
        "runs/half": ("damaged", "checkpoints cannot be read: Permission denied"),
        "runs/private": ("damaged", "private cannot be read: Permission denied"),
        "runs/loop": ("damaged", "loop cannot be read: Too many levels of symbolic links"),
    }


def test_a_run_is_running_while_a_job_holds_it():
    run = write_run("runs/a", {"train.steps": 9})
    with folder.prepare(read_config(run / "config.yaml")):
        shutil.copytree(run, "runs/copy")
        assert [each["status"] for each in listed().values()] == ["unfinished", "running"]
    assert listed()["runs/a"]["status"] == "unfinished" and not (run / ".lock-owner").exists()


@pytest.mark.parametrize("name", [".lock-owner", ".lock"])
def test_a_job_on_another_machine_is_running_while_it_writes(name):
    run = write_run("runs/a", {"train.steps": 9})
    (run / name).write_text(f"process 1 on not-{socket.gethostname()} (SLURM job 7)")
    (run / "metrics.jsonl").touch()
    assert listed()["runs/a"]["status"] == "running"
    for path in run.iterdir():
        os.utime(path, (0, 0))
    assert listed()["runs/a"]["status"] == "unfinished"


def test_no_runs_is_an_answer_and_no_folder_is_an_error():
    assert listed() == {} and "no runs in runs" in gacc_here("runs").out
    done = gacc_here("runs", "nowhere")
    assert done.status == 2 and "nowhere is not a folder" in done.err


def test_looking_at_runs_writes_nothing_locks_nothing_and_imports_no_torch(tmp_path):
    write_run("runs/a")
    (tmp_path / "runs/a/.lock").touch()
    script = """
import fcntl, sys
fcntl.flock = fcntl.lockf = None
from gacc.launcher.commands.main import COMMANDS, main
assert main(["runs"]) == main(["compare", "latest"]) == 0
for command in COMMANDS:
    assert main(["completion", "fish", f"--line=gacc {command} --"]) == 0
assert "torch" not in sys.modules
"""
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    done = gacc(cwd=tmp_path, command=[sys.executable, "-c", script])
    assert done.status == 0, done.err
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
