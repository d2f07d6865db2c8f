"""Stopping, resuming and sharing a folder, through the real command."""

import os
import signal
import time

import pytest

from tests.cli import gacc, gacc_forked, gacc_here
from tests.trouble import checkpoints, is_gone, paused_job, recipe, steps, until, weights

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("send", "number", "ranks"),
    [
        (os.killpg, signal.SIGTERM, 2),
        pytest.param(os.killpg, signal.SIGUSR1, 2, marks=slow),
        pytest.param(os.killpg, signal.SIGINT, 2, marks=slow),
        pytest.param(os.killpg, signal.SIGTERM, 1, marks=slow),
        pytest.param(os.kill, signal.SIGHUP, 1, marks=slow),
        pytest.param(os.kill, signal.SIGINT, 1, marks=slow),
        pytest.param(os.kill, signal.SIGUSR1, 2, marks=slow),
    ],
)
def test_a_signal_saves_and_stops(tmp_path, send, number, ranks):
    with paused_job(tmp_path, f"launch.nproc={ranks}", "data.workers=1", "train.steps=100000") as (job, family):
        send(job.pid, number)
        (tmp_path / "go").touch()
        while job.poll() is None:
            if number != signal.SIGINT:
                send(job.pid, number)  # All through the save and the exit.
            time.sleep(0.01)
        err = job.stderr.read()
        assert (job.returncode, "Traceback" in err) == (75, False), err
        assert checkpoints(tmp_path / "run") == steps(tmp_path / "run")[-1:]
        until(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 2])
def test_a_second_ctrl_c_ends_at_once(tmp_path, ranks):
    with paused_job(tmp_path, f"launch.nproc={ranks}") as (job, family):
        os.killpg(job.pid, signal.SIGINT)
        until(lambda: "Ctrl-C again" in job.stderr.readline())
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait() == 130
        assert all(is_gone(process.pid) for process in family)


@slow
def test_a_signal_to_one_rank_then_a_resume_by_folder_alone(tmp_path):
    line = ["train", *recipe(tmp_path), "launch.nproc=2"]
    assert gacc(*line, "run.dir=run", "task.does=SIGUSR1", "launch.max_restarts=1", cwd=tmp_path).status == 75
    assert checkpoints(tmp_path / "run") == [4]
    (tmp_path / "elsewhere").mkdir()
    result = gacc_forked("train", f"run.dir={tmp_path}/run", "task.does=null", cwd=tmp_path / "elsewhere")
    assert result.status == 0, result.err
    assert gacc_forked(*line, "run.dir=calm", cwd=tmp_path).status == 0
    assert weights(tmp_path / "run") == weights(tmp_path / "calm")


@slow
def test_a_signal_during_start_up_is_kept(tmp_path):
    line = ["train", *recipe(tmp_path), "launch.nproc=2", "run.dir=run"]
    (tmp_path / "yaml.py").write_text(  # The command imports this before it has read its arguments.
        "import os, signal, sys\nos.kill(os.getpid(), signal.SIGUSR1)\n"
        "sys.path.remove(os.getcwd())\ndel sys.modules['yaml']\nimport yaml\n"
    )
    result = gacc(*line, cwd=tmp_path)
    assert (result.status, "Traceback" in result.err) == (75, False), result.err
    assert checkpoints(tmp_path / "run") == steps(tmp_path / "run")[-1:]


@slow
def test_a_stopped_trial_stops_its_sweep_which_then_resumes(tmp_path):
    line = ["train", *recipe(tmp_path), "-m", "seed=1,2", "run.dir=run", "task.does=SIGTERM"]
    assert gacc_forked(*line, cwd=tmp_path).status == 75
    assert not (tmp_path / "run/1").exists()
    assert gacc_forked(*line, cwd=tmp_path).status == 0
    assert steps(tmp_path / "run/0") == steps(tmp_path / "run/1") == list(range(1, 9))


@pytest.mark.slow
def test_a_live_job_holds_its_folder_and_a_killed_one_does_not(tmp_path):
    with paused_job(tmp_path, "launch.nproc=2", "data.workers=1") as (job, family):
        before = (tmp_path / "run/config.yaml").read_text()
        second = gacc_here("train", f"run.dir={tmp_path}/run", "seed=5")
        assert (second.status, f"in use by process {job.pid}" in second.err) == (2, True), second.err
        assert (tmp_path / "run/config.yaml").read_text() == before
        job.kill()
        job.wait()
        result = gacc_forked("train", "run.dir=run", "launch.nproc=1", "data.workers=0", cwd=tmp_path)
        assert result.status == 0, result.err
        assert all(is_gone(process.pid) for process in family)
