"""Which errors are a lack of memory, and which layout comes next. No rank runs here."""

import contextlib
import errno
import gc
import json
import signal
import weakref
from dataclasses import asdict

import pytest
import torch

from gacc.launcher.cluster import launch, machine, rank_count
from gacc.launcher.cluster.failure import Failure, RankFailed
from gacc.launcher.cluster.placement import Placement
from gacc.launcher.cluster.processes import run_ranks
from gacc.launcher.cluster.refit import Refitter
from gacc.launcher.cluster.refit_record import Record
from gacc.launcher.cluster.setback import Setback, memory_of
from gacc.launcher.config import unset
from gacc.launcher.config.load import from_dict, to_dict
from gacc.launcher.errors import InputError
from gacc.launcher.io import run_files


def wrapped(error, kind=ValueError):
    outer = kind("it failed")
    outer.__context__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (torch.OutOfMemoryError("planted"), "device"),
        (RuntimeError("CUDA error: out of memory"), "device"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "device"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"), "device"),
        (RuntimeError("NCCL error: unhandled cuda error\nFailed to CUDA calloc 6291456 bytes"), "device"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "device"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"), "host"),
        (MemoryError(), "host"),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), "host"),
        (wrapped(torch.OutOfMemoryError()), "device"),
        (ExceptionGroup("several", [KeyError(), MemoryError()]), "host"),
        (wrapped(MemoryError(), InputError), None),
        (RuntimeError("out of resource: shared memory, Required: 294912"), None),
        (RuntimeError("No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 294912"), None),
        (torch.OutOfMemoryError("out of resource: triton_mm Required: 294912 Hardware limit:232448"), None),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (KeyError("out of memory"), None),
    ],
)
def test_which_memory_ran_out(error, memory):
    assert memory_of(error) == memory


def test_a_lone_rank_frees_the_graph_of_a_backward_that_failed():
    def run_out(_):
        raise MemoryError

    weight = torch.ones(4, requires_grad=True)
    saved = weight.exp()
    waiting = saved.square()
    failing = weight.sin()
    failing.register_hook(run_out)
    memory = weakref.ref(saved.untyped_storage())
    with contextlib.suppress(MemoryError):
        (waiting + failing).sum().backward()
    del saved, waiting, failing
    gc.collect()
    assert memory() is not None
    launch._free_memory(from_dict({"task": {"_target_": "mine.Task"}}))
    assert memory() is None


def test_the_count_of_the_kernels_kills(tmp_path):
    assert machine.oom_kills(tmp_path / "vmstat") == 0
    (tmp_path / "vmstat").write_text("drop_slab 1\noom_kill 3\nnuma_hit 7\n")
    assert machine.oom_kills(tmp_path / "vmstat") == 3


@pytest.mark.parametrize(("kills", "memory"), [(0, None), (1, "host")])
def test_a_killed_rank_ran_out_of_memory_only_if_the_kernel_counted_a_kill(monkeypatch, kills, memory):
    monkeypatch.setattr(machine, "oom_kills", iter([5, 5 + kills]).__next__)
    with pytest.raises(RankFailed) as error:
        run_ranks(lambda *_: signal.raise_signal(signal.SIGKILL), [Placement()], fork=True, limit_s=60)
    assert getattr(error.value.failure.setback, "memory", None) == memory


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a command in one run folder. The keys in `own` are the user's, and those in `shipped` a recipe's."""
    run_files.begin(tmp_path)

    def start(own=None, shipped=None, gpus=0, ranks=2, task="mine.Task"):
        monkeypatch.setattr(rank_count, "gpus", lambda device: gpus)
        config = from_dict({"task": {"_target_": task}, "batch": {"size": 8}}).in_folder(tmp_path)
        config = config.override((own or {}) | (shipped or {}))
        left = unset.record(to_dict(config), set(own or {}))
        config = unset.choose(config, left)
        return Refitter(config, Record.read(config), ranks, ranks)

    return start


def ran_out(memory="device", **facts):
    failure = Failure(1, "rank 1 failed", True, Setback("it ran out", memory, **facts))
    return Failure.from_dict(json.loads(json.dumps(asdict(failure))))


def refused(why):
    return Failure(2, why, setback=Setback(why))


def to_the_end(refitter, failure):
    """The last layout that is tried if each ends in `failure`, and the error after it."""
    layout = ""
    with pytest.raises(RankFailed) as error:
        while refitter.go_on(failure):
            layout = refitter.layout()
    return set(layout.split()), str(error.value)


SPLIT = {"accumulation.micro_batch=1"}
RECOMPUTED = {"activation_checkpointing=true"}
SHARDED = {"sharding.stage=3"}


@pytest.mark.parametrize(
    ("job", "failure", "layout"),
    [
        ({}, ran_out(), SPLIT | RECOMPUTED | SHARDED),
        ({"ranks": 1}, ran_out(), SPLIT | RECOMPUTED),
        ({"gpus": 2}, ran_out(), SPLIT | RECOMPUTED | SHARDED | {"offload.activations=true", "offload.optimizer=true"}),
        ({"gpus": 2}, ran_out(phase="building"), SHARDED | {"offload.optimizer=true"}),
        ({}, ran_out(phase="evaluating"), SPLIT | SHARDED),
        ({"gpus": 2}, ran_out("host"), {"checkpoint.staging_mb=0"}),
        ({}, ran_out(barred={"split": "the model has BatchNorm"}), RECOMPUTED | SHARDED),
        ({"own": {"clip.after_reduce": False}}, ran_out(), RECOMPUTED),
        ({"own": {"accumulation.steps": 2, "sharding.stage": 1}}, ran_out(), RECOMPUTED),
        (
            {"shipped": {"accumulation.micro_tokens": 4096}},
            ran_out(most_tokens=4000, is_one_sample=True),
            RECOMPUTED | SHARDED,
        ),
    ],
)
def test_only_the_steps_that_can_help_are_tried_and_none_outlasts_giving_up(start, job, failure, layout):
    last, message = to_the_end(start(**job), failure)
    assert last == layout
    assert "gacc plan --fit" in message
    assert start(**job).layout() == ""


def test_a_limit_on_tokens_falls_below_the_micro_batch_that_did_not_fit(start):
    refitter = start(shipped={"accumulation.micro_tokens": 4096}, own={"activation_checkpointing": False}, ranks=1)
    assert refitter.go_on(ran_out(most_tokens=600)) == {"accumulation.micro_tokens": 512}


def test_an_automatic_batch_size_stays(start):
    refitter = start(own={"batch.size": "auto"})
    assert refitter.go_on(ran_out()) == {"accumulation.micro_batch": 8, "accumulation.steps": 2}
    assert start(own={"batch.size": "auto", "accumulation.micro_batch": 4}).values() == {"accumulation.steps": "auto"}


def test_a_refused_step_is_passed_over_and_an_error_that_stays_is_the_jobs_own(start):
    refitter = start(own={"accumulation.steps": 1}, ranks=1, gpus=1)
    refitter.go_on(ran_out())
    refitter.go_on(refused("no"))
    assert refitter.layout() == "activation_checkpointing=true"
    refitter.go_on(refused("no"))
    assert refitter.layout() == "offload.optimizer=true"
    assert refitter.go_on(refused("no")) is None


def test_an_offload_that_fills_the_host_is_taken_back(start):
    refitter = start(gpus=1, ranks=1)
    assert refitter.go_on(ran_out(phase="building")) == {"offload.optimizer": True}
    assert "offload.optimizer=true failed" in to_the_end(refitter, ran_out("host", phase="building"))[1]


def test_with_nothing_left_a_restart_may_still_be_used(start):
    assert start(ranks=1).go_on(ran_out(phase="building"), may_restart=True) is None


def test_a_later_start_takes_the_changes_unless_it_excludes_them(start):
    pinned = {"accumulation.steps": 1}
    start(own=pinned, ranks=1).go_on(ran_out())
    assert start(own=pinned).values() == {"activation_checkpointing": "selective"}
    assert start(own={"activation_checkpointing": False}).values() == {}
    assert start(own={"cuda_graphs": True}).values() == {"activation_checkpointing": False}
    assert start(task="mine.Other").values() == {}


def test_a_users_file_of_the_records_name_is_left_alone(start, tmp_path):
    (tmp_path / "refit.json").write_text("{}")
    with pytest.raises(InputError, match="not a file that gacc wrote"):
        start().go_on(ran_out())
    assert (tmp_path / "refit.json").read_text() == "{}"


def test_ranks_share_a_sample_that_is_too_long_for_one_and_split_experts(start):
    sizes = {"context": 4, "tensor": 1, "expert": 8}
    layout, _ = to_the_end(start(), ran_out(most_tokens=8192, is_one_sample=True, largest_sizes=sizes))
    assert {"parallel.context=2", "parallel.expert=2"} <= layout
