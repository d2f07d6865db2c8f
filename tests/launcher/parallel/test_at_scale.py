"""One rank of a large job, with no GPU. Set GACC_TEST_FULL_DEPTH=1 to give the models all their layers."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

pytest.importorskip("transformers")

from benchmarks.work import updates
from benchmarks.work.gpu import counting
from benchmarks.work.models import MODELS
from gacc import conf
from gacc.launcher.assembly import job as jobs
from gacc.launcher.config.load import from_dict
from gacc.launcher.engine import reduction
from gacc.launcher.engine.guarded import Guard
from gacc.launcher.engine.lockstep import BlockOrder
from gacc.launcher.engine.pool import BufferPool
from gacc.launcher.parallel import expert
from gacc.launcher.plan.hardware import assume, read_gpu
from gacc.launcher.plan.predict import predict
from gacc.launcher.training.statistics import StepStatistics
from gacc.launcher.training.step import Step
from gacc.ops import fused, host_copies
from tests.launcher.training.test_cuda import CUDA, FakeWorld, pretend_gpu
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

IS_FULL = bool(os.environ.get("GACC_TEST_FULL_DEPTH"))


def llama_70b():
    shape = yaml.safe_load((Path(conf.__file__).parent / "model/llama_70b.yaml").read_text())
    sizes = {name: shape[name] for name in ("layers", "hidden", "heads", "kv_heads", "ffn")}
    model = replace(MODELS["llama_1b"], **sizes, length=16384, micro_batch=1)
    return model, 256, {"parallel": {"tensor": 8, "context": 4}, "sharding": {"stage": 3}}


def qwen3_30b_a3b():
    return (
        replace(MODELS["qwen3_30b_a3b"], objective="causal", mean_length=None),
        64,
        {"parallel": {"expert": 16}, "sharding": {"stage": 3}},
    )


def configured(case, folder):
    model, ranks, keys = case()
    model = model if IS_FULL else model.tiny()
    slurm = {"nodes": ranks // 8, "gpus_per_node": 8}
    return model, ranks, from_dict(model.write(folder) | keys | {"slurm": slurm})


@contextlib.contextmanager
def without_values(*more):
    """Leaves out what needs values or a driver. Each of `more` is an owner, a name and its replacement."""
    skipped = *updates.NEED_VALUES, (BlockOrder, "_compare"), (torch.cuda, "current_stream")
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in (*((*each, lambda *_: {}) for each in skipped), *more):
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


def fake_forward(_, __, config, ranks):
    """Fake tensors raise on any mix of devices, and the fake process group takes NCCL's calls."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    config = config.override({"ops.backend": "torch"})
    unguarded = [(Guard, name, lambda _: None) for name in ("engage", "lift")]  # A fake tensor cannot change its class.
    unknown = [
        (torch.backends.cuda, "can_use_flash_attention", lambda _: False),
        (host_copies, "on_host", lambda _: None),
    ]
    with without_values(*unguarded, *unknown), pretend_gpu():
        with FakeTensorMode(allow_non_fake_inputs=True):
            job = jobs.build_job(config, FakeWorld(CUDA, 0, ranks, 0, 8))
        micro_batch = job.state.train[0, config.batch.size][0]
        with job.state.shard.pieces[0].master.fake_mode, torch.no_grad():
            loss = job.runner.call(micro_batch, "loss")
    return loss.device, loss.shape, sum(piece.master.numel() for piece in job.state.shard.pieces)


@pytest.mark.parametrize("case", [llama_70b, qwen3_30b_a3b])
def test_a_rank_builds_its_share_and_runs_forward_on_fake_cuda_tensors(tmp_path, case):
    _, ranks, config = configured(case, tmp_path)
    ((device, shape, elements),) = on_ranks(1, fake_forward, {"device": "cpu"}, config, ranks)
    plan = predict(config, assume(config, read_gpu("h100")))
    assert (device, shape) == (CUDA, ())
    assert elements == pytest.approx(plan.parameters / ranks, rel=0.02)


def whole_update(_, __, config, ranks):
    """Autograd cannot run on fake CUDA tensors, so this is on the meta tensors that stand for a GPU's."""
    stand_ins = [
        (expert, "FakeTensor", torch.Tensor),  # The routing is then even.
        (jobs, "Mesh", updates.dry_mesh),
        (torch.Tensor, "pin_memory", lambda tensor: tensor),
        (StepStatistics, "_require_same_paths", lambda *_: None),
        (reduction, "BufferPool", lambda _: BufferPool(torch.device("meta"))),
    ]
    with without_values(*stand_ins), fused.using("kernels"), counting() as counter:
        job = jobs.build_job(config, FakeWorld(CUDA, 0, ranks, 0, 8))
        micro_batches = job.state.train[0, config.batch.size]
        ledger = counter.restart()
        is_applied = Step(job).run(micro_batches, 0).applied
    tokens = sum(each.tokens for each in micro_batches)
    syncs = sum(work.syncs for line, work in ledger.by(lambda _, line: line).items() if "transformers/" not in line)
    return is_applied, syncs, ledger.total().flops, tokens * job.flops_per_token


@pytest.mark.parametrize("case", [llama_70b, qwen3_30b_a3b])
def test_it_makes_a_whole_update_with_its_share_of_the_work(tmp_path, case):
    _, ranks, config = configured(case, tmp_path)
    ((is_applied, syncs, flops, of_its_samples),) = on_ranks(1, whole_update, {"device": "cpu"}, config, ranks)
    assert is_applied
    assert syncs == 1  # Under parallel.expert a real rank also reads each layer's counts.
    assert flops == pytest.approx(of_its_samples / config.ranks_per_sample, rel=0.15)
