"""Starting and ending ranks, through the real command."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.cli import COMMAND, gacc, gacc_forked, line_recipe, metrics, read_config, without_progress

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]


@contextmanager
def waiting_job(tmp_path):
    """A two-rank job that has reached its first forward pass."""
    line = [*COMMAND, *line_recipe(tmp_path), "launch.nproc=2", "task.trouble=wait"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    job = subprocess.Popen(line, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    ranks = []
    try:
        while len(marks := list(tmp_path.glob("pid-*"))) < 2:
            assert job.poll() is None, job.stderr.read().decode()
            time.sleep(0.05)
        ranks = [psutil.Process(int(mark.name.split("-")[2])) for mark in marks]
        yield job, ranks
    finally:
        job.kill()
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        job.communicate()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_two_ranks_with_loader_workers_share_one_folder(tmp_path):
    result = gacc(*line_recipe(tmp_path), "launch.nproc=2", "data.workers=1", cwd=tmp_path)
    assert result.status == 0, result.err
    assert {path.name for path in tmp_path.iterdir()} == {"mine", "runs"}
    (folder,) = (tmp_path / "runs").iterdir()
    assert read_config(folder / "config.yaml").run.dir == str(folder)
    assert [row["step"] for row in metrics(folder) if row["kind"] == "train"] == [1, 2]


def test_an_error_in_one_rank_is_shown_once(tmp_path):
    result = gacc_forked(*line_recipe(tmp_path), "launch.nproc=2", "task.trouble=raise", cwd=tmp_path)
    assert (result.status, result.err.count("Traceback")) == (1, 1), result.err
    assert "rank 1 failed" in result.err
    (log,) = tmp_path.glob("runs/*/logs/gacc.log")
    assert result.err.endswith(f"ZeroDivisionError: planted [/bold]\nThe log is {log.relative_to(tmp_path)}\n")
    assert without_progress(log.read_text()).endswith(result.out + result.err)
    assert "ZeroDivisionError" in log.with_name("rank-1.log").read_text()


def test_a_killed_rank_is_named(tmp_path):
    result = gacc_forked(*line_recipe(tmp_path), "launch.nproc=2", "task.trouble=die", cwd=tmp_path)
    assert result.status == 1
    assert "rank 1 was killed by SIGKILL" in result.err
    assert "Traceback" not in result.err


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_crash_in_native_code_leaves_its_stack_in_the_log(tmp_path, ranks):
    gacc_forked(*line_recipe(tmp_path), f"launch.nproc={ranks}", "task.trouble=fault", "run.dir=run", cwd=tmp_path)
    log = (tmp_path / "run/logs/gacc.log").read_text()
    assert "Segmentation fault" in log and "line_task.py" in log


def test_bad_input_on_every_rank_is_one_line(tmp_path):
    result = gacc_forked(*line_recipe(tmp_path), "launch.nproc=2", "task.troubel=1", cwd=tmp_path)
    assert (result.status, result.err.count("\n")) == (2, 1), result.err
    assert "Did you mean task.trouble?" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGQUIT, signal.SIGKILL], ids=lambda number: number.name)
def test_ranks_listen_on_loopback_and_end_with_the_launcher(tmp_path, number):
    with waiting_job(tmp_path) as (job, ranks):
        sockets = [found for process in (psutil.Process(job.pid), *ranks) for found in process.net_connections()]
        listening = {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::1"}
        job.send_signal(number)
        assert b"Traceback" not in job.communicate(timeout=60)[1]
        assert job.returncode == (131 if number == signal.SIGQUIT else -9)
        while not all(map(is_gone, ranks)):
            time.sleep(0.05)


def torchrun(tmp_path, *overrides):
    # The file rendezvous picks a free port for the ranks, so that tests can run side by side.

    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meet", "--rdzv-conf=store_type=file"]
    command = [*TORCHRUN, *meet, "--local-addr=127.0.0.1", "-m", "gacc.launcher"]
    return gacc(*line_recipe(tmp_path), *overrides, cwd=tmp_path, command=command)


@pytest.mark.slow
def test_ranks_of_torchrun_that_start_apart_share_one_folder(tmp_path, monkeypatch):
    late = "import os, time\nif os.environ.get('RANK') == '1':\n    time.sleep(2)\n"
    (tmp_path / "sitecustomize.py").write_text(late)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = torchrun(tmp_path)
    assert result.status == 0, result.err
    (folder,) = (tmp_path / "runs").iterdir()
    assert metrics(folder)[0]["samples"] == 4


@pytest.mark.slow
def test_ranks_of_torchrun_print_a_config_error_once(tmp_path):
    result = torchrun(tmp_path, "optimizer.lrr=1")
    assert result.status != 0
    assert result.err.count("Did you mean optimizer.lr?") == 1


@pytest.mark.slow
def test_ranks_of_torchrun_name_the_one_that_stalls(tmp_path):
    result = torchrun(tmp_path, "task.trouble=wait", "launch.timeout_s=3")
    assert result.status != 0
    assert result.err.count("gacc: error: rank 0, rank 1 stalled") == 1, result.err
