"""The batch script. `cluster/test_slurm.py` submits it."""

import subprocess
import sys

import pytest

from tests.cli import gacc, gacc_here


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def dry_run(*overrides):
    return gacc_here("submit", "+recipe=bert", "--dry-run", "--no-plan", *overrides)


def test_a_dry_run_writes_nothing_and_imports_no_torch(tmp_path):
    script = """
import sys
from gacc.launcher.commands.main import main
line = "submit recipe=bert --dry-run --no-plan device=cuda slurm.nodes=2 slurm.gpus_per_node=8 slurm.time=12:00:00"
assert main(line.split()) == 0 and "torch" not in sys.modules
"""
    result = gacc(cwd=tmp_path, command=[sys.executable, "-c", script])
    assert result.status == 0, result.err
    wanted = ("nodes=2", "gpus-per-node=8", "time=12:00:00", "signal=USR1@300", "requeue", "open-mode=append")
    assert {f"#SBATCH --{option}" for option in wanted} <= set(result.out.splitlines())
    assert not list(tmp_path.iterdir())


def test_a_time_in_yaml_is_hours(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/a.yaml").write_text("# @package _global_\ntask: {_target_: a.B}\nslurm:\n  time: 12:00:00\n")
    assert "--time=12:00:00\n" in gacc_here("submit", "-cd", ".", "recipe=a", "--dry-run", "--no-plan").out


@pytest.mark.parametrize(
    ("overrides", "text"),
    [
        (["slurm.extra.mem=64G", "slurm.extra.exclusive=true"], "#SBATCH --mem=64G\n#SBATCH --exclusive\n"),
        (["slurm.extra=['--qos=high','--exclusive']"], "#SBATCH --qos=high\n#SBATCH --exclusive\n"),
        (["slurm.setup=module load cuda && echo $HOME"], "\nmodule load cuda && echo $HOME\n"),
        (["slurm.setup=['a b',c]"], "\na b\nc\n"),
        (["slurm.gpus_per_node=a100:8"], "#SBATCH --gpus-per-node=a100:8\n"),
        (["slurm.gpus_per_node=8", "slurm.extra.gres=gpu:a100:8"], "--ntasks-per-node=1\n#SBATCH --output"),
        (["slurm.time=4"], "--signal=USR1@60\n"),
        (["-m", "seed=1,2,3"], "--array=0-2\n"),
        (['slurm.account=a" --qos=b'], '--account="a\\" --qos=b"\n'),
    ],
)
def test_keys_reach_the_script(overrides, text):
    result = dry_run(*overrides)
    assert text in result.out, result.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["slurm.partition=a\n#SBATCH --qos=b"], "slurm.partition holds a line break"),
        (["run.dir=a\ntouch b"], "run.dir holds a line break"),
        (["slurm.extra=['--qos=a\ntouch b']"], "holds a line break"),
        (["slurm.gpus_per_node=a100"], "as in a100:8"),
        (["slurm.gpus_per_node=4", "slurm.extra.gres=gpu:8"], "asks for 8"),
        (["slurm.extra.gres=gpu:a100:3", "sharding.group_size=2"], "data-parallel ranks, 3"),
        (["slurm.gpus_per_node=a100:3", "sharding.group_size=2"], "data-parallel ranks, 3"),
        (["slurm.time=soon"], "slurm.time cannot be"),
        (["slurm.time=2", "slurm.signal_s=120"], "no time to train"),
        (["slurm.extra.nodes=2"], "Use slurm.nodes"),
        (["-m", "slurm.nodes=1,2"], "share their slurm.* keys"),
        (["-m", "optimizer.lr=1e-3,-1"], "optimizer.lr cannot be -1"),
        (["slurm.nodes=3", "slurm.gpus_per_node=2", "sharding.group_size=4"], "does not divide"),
    ],
)
def test_bad_input_is_refused(overrides, message):
    result = dry_run(*overrides)
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err


def test_a_value_never_becomes_a_command(tmp_path):
    odd = tmp_path / "it's\n$(touch planted)\ntouch planted `touch planted`"
    odd.mkdir()
    echo = """slurm.setup=srun() { printf '%s|' "$@"; }"""
    script = dry_run("-cd", odd, "run.dir=$(touch planted)", "slurm.account=$(touch planted)", echo).out
    out = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert f"|--config-dir|{odd}|--from|{tmp_path}/$(touch planted)/slurm/" in out
    assert not (tmp_path / "planted").exists()


def test_data_that_is_missing_is_pointed_out_before_the_job_waits_in_the_queue(tmp_path):
    (tmp_path / "a[1].txt").write_text("text")
    missing = dry_run("data.path=*.txt", "data.eval_path=typo.txt")
    assert missing.status == 0 and missing.err.count("not on this machine") == 1 and "typo.txt" in missing.err
    assert dry_run("data.path=a[1].txt", "data.eval_path=hf:some/name").err == ""
