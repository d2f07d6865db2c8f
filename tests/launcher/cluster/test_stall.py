"""Ranks that die or stall, and restarts."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gacc.launcher.cluster.stall import Report, blame, is_excused
from tests.cli import gacc, gacc_forked
from tests.trouble import is_gone, rank_pids, recipe, steps, weights

slow = pytest.mark.slow


def train(folder, *overrides):
    return gacc_forked("train", *recipe(folder), "run.dir=run", "launch.nproc=2", *overrides, cwd=folder)


def test_the_blame_falls_on_the_rank_that_others_wait_for():
    waiting, behind, ahead = Report(11, 8, True, ""), Report(10, 7, False, "here"), Report(10, 8, False, "")
    assert blame({0: waiting, 1: behind}, 2, 10).startswith("rank 1 stalled")
    assert blame({0: ahead, 1: ahead, 2: behind}, 3, 10).startswith("rank 2 stalled")  # As on GPUs.
    assert blame({0: waiting, 2: waiting}, 3, 10).startswith("rank 1 stalled or died")
    assert "waiting for each other" in blame({0: waiting, 1: waiting}, 2, 10)
    working = Report(0, 7, False, "")
    assert blame({0: waiting, 1: working}, 2, 10) is None
    assert blame({0: ahead, 1: working}, 2, 10) is None  # As on GPUs, while rank 1 compiles.


@pytest.mark.parametrize(
    ("file", "excused"),
    [("/triton/compiler/compiler.py", True), ("/bdb.py", True), ("/pydevd_comm.py", False), ("/task.py", False)],
)
def test_which_work_on_another_thread_is_excused(file, excused):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(eval, compile("ask()", file, "eval"), {"ask": is_excused}).result() == excused


@slow
def test_compiling_backward_on_another_thread_is_excused():
    answers = []

    def ask(graph):
        answers.append((threading.current_thread() is threading.main_thread(), is_excused()))

    x = torch.ones(3, requires_grad=True)
    options = {"post_grad_custom_post_pass": ask, "fx_graph_cache": False}
    loss = torch.compile(lambda x: x.sin(), options=options)(x).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()
    assert answers == [(True, True), (False, True)]
    assert not is_excused()


@pytest.mark.parametrize(
    ("overrides", "rank"),
    [
        pytest.param("task.does=pause", 1, marks=slow),
        pytest.param("task.does=SIGSTOP launch.nproc=3", 2, marks=slow),
        pytest.param("task.does=pause task.during=eval", 1, marks=slow),
        pytest.param("task.does=stall_save", 1, marks=slow),
        pytest.param("task.does=pause sharding.stage=3 launch.nproc=3", 2, marks=slow),
        pytest.param("task.does=pause launch.nproc=1", 0, marks=slow),
    ],
)
def test_a_stalled_rank_is_named(tmp_path, overrides, rank):
    result = train(tmp_path, "launch.timeout_s=3", *overrides.split())
    assert result.status == 1
    assert result.err.startswith(f"gacc: error: rank {rank} stalled"), result.err
    assert "gloo" not in result.err
    assert all(map(is_gone, rank_pids(tmp_path)))


SLOW_TO_START = """
import time
from troubled_task import Troubled


class SlowToStart(Troubled):
    def __init__(self, part):
        super().__init__()
        self.part, self.checked = part, False

    def dawdle(self, part):
        time.sleep(6 if part == self.part and self.rank == 0 else 0)

    def dataset(self, split):
        self.dawdle(f"{split} set")
        return super().dataset(split)

    def initialise(self, name, shape):
        self.dawdle(name)
        return 0.5

    def predict(self, model, batch):
        return {"y": model(batch["x"])}

    def score(self, outputs):
        if not self.checked:
            self.checked = True
            self.dawdle("first score")
        return {"mean": outputs["y"].mean().item()}


class SlowLogger:
    def __init__(self, run_dir):
        self.write = self.close = lambda _: None

    def open(self, plan):
        time.sleep(6)
"""


def train_with_no_slack(folder, *overrides):
    """Collectives time out at `launch.timeout_s` itself."""
    no_slack = "import sys; from gacc.launcher.cluster import launch; launch._SLACK_S = 0; "
    main = "from gacc.launcher.commands.main import main; sys.exit(main(sys.argv[1:]))"
    return gacc("train", *recipe(folder), *overrides, cwd=folder, command=[sys.executable, "-c", no_slack + main])


@slow
@pytest.mark.parametrize(("part", "overrides"), [("train set", []), ("0.weight", ["lora.rank=1"]), ("first score", [])])
def test_a_long_start_up_is_no_stall_and_times_no_rank_out(tmp_path, part, overrides):
    recipe(tmp_path)
    (tmp_path / "mine/slow_task.py").write_text(SLOW_TO_START)
    task = "task._target_=slow_task.SlowToStart", f"task.part='{part}'"
    result = train_with_no_slack(tmp_path, *task, "launch.nproc=2", "launch.timeout_s=4", *overrides)
    assert result.status == 0, result.err


@slow
def test_a_logger_that_is_slow_to_open_times_no_rank_out(tmp_path):
    assert train(tmp_path, "train.steps=2").status == 0  # The guards of a new run would wait for rank 0 anyway.
    (tmp_path / "mine/slow_task.py").write_text(SLOW_TO_START)
    keys = "run.dir=run", "launch.nproc=2", "launch.timeout_s=4", "+logger._target_=slow_task.SlowLogger"
    result = train_with_no_slack(tmp_path, *keys)
    assert result.status == 0, result.err


@slow
@pytest.mark.parametrize("staging", [0, 64])
def test_a_slow_save_is_no_stall_and_times_no_rank_out(tmp_path, staging):
    keys = ("launch.nproc=2", "launch.timeout_s=4", "task.does=slow_save", "checkpoint.every=4", "sharding.stage=0")
    result = train_with_no_slack(tmp_path, *keys, f"checkpoint.staging_mb={staging}")
    assert result.status == 0, result.err


@slow
@pytest.mark.parametrize(("does", "ranks"), [("SIGKILL", 2), ("pause", 2), ("raise", 1)])
def test_a_restart_gives_the_same_weights(tmp_path, does, ranks):
    common = [f"launch.nproc={ranks}", "checkpoint.every=1", "launch.timeout_s=3"]
    result = train(tmp_path, *common, f"task.does={does}", "launch.max_restarts=2")
    assert (result.status, result.err.count("gacc: restart")) == (0, 1), result.err
    assert train(tmp_path, *common, "run.dir=calm").status == 0
    assert steps(tmp_path / "run") == list(range(1, 9))
    assert weights(tmp_path / "run") == weights(tmp_path / "calm")


@slow
@pytest.mark.parametrize(
    ("overrides", "status", "restarts"),
    [("task.does=raise task.always=true", 1, 2), ("task.does=diverge", 1, 0), ("task.dose=1", 2, 0)],
)
def test_restarts_run_out_and_skip_what_they_cannot_mend(tmp_path, overrides, status, restarts):
    result = train(tmp_path, "launch.max_restarts=2", *overrides.split())
    assert (result.status, result.err.count("gacc: restart")) == (status, restarts), result.err
