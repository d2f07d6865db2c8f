"""What is decided before a rank trains."""

import functools
import gc
import os
import sys
import tempfile
import weakref
from unittest import mock

import pytest
import torch

from gacc.launcher.cluster import folder, machine, naming, signals
from gacc.launcher.cluster.placement import Placement, inherited_placement
from gacc.launcher.cluster.stop import StopReason
from gacc.launcher.config.load import from_dict
from gacc.launcher.errors import InputError
from gacc.launcher.training.launch import launch_training
from tests.cli import gacc

TASK = {"task": {"_target_": "mine.Task"}}


@pytest.fixture(autouse=True)
def own_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


def test_jobs_that_start_in_one_second_get_two_folders(monkeypatch):
    monkeypatch.setattr(naming, "stamp", lambda: "now")
    assert [folder.make(None).name for _ in range(2)] == ["now", "now_2"]


def test_each_run_of_a_slurm_job_finds_its_folder_after_a_requeue(monkeypatch):
    def name(line):
        monkeypatch.setattr(sys, "argv", ["gacc", line])
        return folder.make(None).name

    os.environ.update(SLURM_JOB_ID="9", SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="2")
    assert [name("a"), name("b")] == ["slurm-7_2", "slurm-7_2-2"]
    os.environ["SLURM_RESTART_COUNT"] = "1"
    assert [name("b"), name("a, with the time in it")] == ["slurm-7_2-2", "slurm-7_2"]


def test_a_folder_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    with pytest.raises(InputError, match="Cannot make the folder"):
        folder.make("metrics.jsonl")


def test_a_local_rank_picks_its_gpu():
    assert (machine.device_index(3, visible=1), machine.device_index(3, visible=4)) == (0, 3)
    with pytest.raises(InputError, match="sees only 2 GPUs"):
        machine.device_index(3, visible=2)


@pytest.mark.parametrize(
    ("gpus", "tree", "message"),
    [(0, {"device": "cuda"}, "sees no GPU"), (1, {"launch": {"nproc": 2}}, "each rank needs its own")],
)
def test_too_few_gpus_are_refused(monkeypatch, tmp_path, gpus, tree, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(InputError, match=message):
        launch_training(from_dict(TASK | tree))
    assert not list(tmp_path.iterdir())


def test_cores_are_divided_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    os.environ.pop("OMP_NUM_THREADS", None)
    assert [machine.threads_for_rank(ranks) for ranks in (1, 3, 16)] == [8, 2, 1]
    os.environ["OMP_NUM_THREADS"] = "5"
    assert machine.threads_for_rank(4) == 5


def test_the_triton_cache_is_local_unless_the_user_chose(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    os.environ.pop("TRITON_HOME", None)
    os.environ["TRITON_CACHE_DIR"] = "chosen"
    machine.use_local_compiler_cache()
    assert os.environ.pop("TRITON_CACHE_DIR") == "chosen"
    machine.use_local_compiler_cache()
    assert os.environ["TRITON_CACHE_DIR"].startswith(str(tmp_path))


def test_torchruns_environment_gives_the_placement():
    os.environ.update(RANK="3", WORLD_SIZE="4", LOCAL_RANK="1", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    assert inherited_placement() == Placement(3, 4, 1, 2)
    del os.environ["MASTER_PORT"]
    with pytest.raises(InputError, match="MASTER_PORT"):
        inherited_placement()


def test_an_unfinished_run_has_status_75():
    assert {reason: (reason.status, reason.is_final) for reason in StopReason} == {
        "finished": (0, True),
        "signal": (75, False),
        "patience": (0, True),
        "callback": (0, True),
    }


@pytest.mark.slow
def test_spawned_ranks_join_without_hydra(tmp_path):
    """Ranks are spawned on a machine with GPUs."""
    script = """
import os, sys
from gacc.launcher.cluster.join import join, leave
from gacc.launcher.cluster.processes import run_ranks
from gacc.launcher.cluster.launchers import Launchers
from gacc.launcher.config.load import from_dict

def body(placement, end):
    config = from_dict({"task": {"_target_": "a.B"}, "device": "cpu", "ops": {"backend": "triton"}})
    world = join(placement, config)
    seen = world.gather((world.rank, "hydra" in sys.modules, os.environ["TRITON_INTERPRET"]))
    leave(world)
    return seen

if __name__ == "__main__":
    print(run_ranks(body, Launchers().place(lambda: 2), fork=False, limit_s=60))
"""
    (tmp_path / "script.py").write_text(script)
    result = gacc(cwd=tmp_path, command=[sys.executable, "script.py"])
    assert result.out == "[(0, False, '1'), (1, False, '1')]\n", result.err


def test_a_loader_worker_leaves_its_ranks_garbage_alone():
    def survives_a_collection(_):
        gc.collect()
        return garbage() is not None

    set_up = functools.partial(signals.set_up_worker, os.getpid())
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=survives_a_collection, worker_init_fn=set_up)
    gc.disable()
    try:
        cycle = torch.zeros(1)
        cycle.itself = cycle
        garbage = weakref.ref(cycle)
        del cycle
        with signals.held():
            batches = iter(loader)
        assert list(batches) == [True]
    finally:
        gc.enable()
