"""What `offload.optimizer` puts on a GPU and on its host: on fake tensors anywhere, and on real ones with a GPU."""

import contextlib
import gc
import json
import mmap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import yaml
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from gacc import conf
from gacc.launcher.assembly import optimizer, torch_optimizer
from gacc.launcher.assembly.job import build_job
from gacc.launcher.cluster import machine, setback
from gacc.launcher.data.loader import MicroBatch
from gacc.launcher.distributed.collectives import Group
from gacc.launcher.model import host_pages
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.launcher.training import statistics
from gacc.launcher.training.step import Step
from gacc.ops import pinned, reference, streamed
from gacc.ops.link import Lane
from gacc.ops.owners import slices_in
from gacc.ops.whole import Ranks
from tests.launcher.training import test_offload
from tests.launcher.training.test_cuda import CUDA, FakeWorld, ForwardOnly, OnGpu, clamp, pretend_gpu
from tests.ranks import configure, on_ranks

ON = {"offload.optimizer": True}


@contextlib.contextmanager
def fake_rank(ranks):
    """Rank 0 of a job on fake GPUs. Gives its world, and the directions in which side streams have copied."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    copies = set()
    copy = Lane.copy

    def noted(lane, pairs):
        pairs = list(pairs)
        copies.update((source.device.type, destination.device.type) for destination, source in pairs)
        return copy(lane, pairs)

    def holders(mesh, engine):  # The other ranks are not there to say what they hold.
        replicas = mesh.group(*optimizer.replica_axes(mesh, engine.group.size))
        return Ranks(slices_in(engine.buckets), engine.group, replicas)

    streams = {name: getattr(torch.cpu, name) for name in ("Stream", "Event", "stream", "current_stream")}
    with (
        FakeTensorMode(),
        pretend_gpu(),
        mock.patch.multiple(torch.cuda, default_generators=[torch.Generator()], **streams),
        mock.patch.object(pinned, "zeros", lambda numel, dtype, _: torch.zeros(numel, dtype=dtype, device="cpu")),
        mock.patch.object(Lane, "copy", noted),
        mock.patch.object(optimizer, "_ranks", holders),
        mock.patch.object(machine, "usable_memory", lambda: 1 << 40),
        mock.patch.object(reference, "CPU_TILE", streamed.CHUNK),  # Each view of a fake tensor is slow to make.
    ):
        yield FakeWorld(CUDA, 0, ranks, 0, min(ranks, 8)), copies
    dist.destroy_process_group()


def on_device_only(name):
    collective = getattr(Group, name)

    def call(group, *arguments):
        assert {each.device for each in arguments if torch.is_tensor(each)} == {CUDA}, f"NCCL's {name}"
        return collective(group, *arguments)

    return call


def read(vector):
    return [0.0] * 3 + [1.0] * (len(vector) - 12) + [0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 0.0]


def fake_updates(_, world, configs):
    """For each config, the devices of the state and of the rest, and the copies' directions. Mixing devices raises."""
    found = []
    checked = {name: on_device_only(name) for name in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")}
    for config in configs:
        with (
            fake_rank(2) as (world, copies),
            mock.patch.object(statistics, "read", read),
            mock.patch.object(reference, "_UNBIASED_STEP", torch.empty(())),  # A real tensor may not meet fake ones.
            mock.patch.object(torch_optimizer, "try_out"),  # It compares values.
            mock.patch.multiple(Group, **checked),
        ):
            job = build_job(config, world)
            job.runner = ForwardOnly(job)
            job.root.model.register_forward_pre_hook(lambda model, _: clamp(model.blocks[0].up.weight))
            batch = {name: torch.zeros(2, 5, dtype=torch.int64) for name in ("ids", "labels")}
            for done in range(2):
                assert Step(job).run([MicroBatch(batch, 10, seeds=(1, 2))], done).applied
            with job.state.averaged():
                pieces = job.state.shard.pieces
            state = [x for piece in pieces for x in (piece.master, *piece.moments.values())] + job.state.ema.values
            for instance in getattr(job.state.optimizer, "instances", {}).values():
                state += [x for each in instance.state.values() for x in each.values() if x.dim()]
            rest = [x for piece in pieces for x in (piece.grad, piece.weight)]
            found.append(({x.device.type for x in state}, {x.device.type for x in rest}, copies))
    return found


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch's fake tensors may not take addmm's out_dtype")
def test_updates_keep_the_state_on_the_host_and_all_that_travels_on_the_device():
    shared = ON | {"task._target_": f"{OnGpu.__module__}.OnGpu", "device": "cpu", "ops.backend": "torch"}
    shared |= {"ema.decay": 0.9, "bucket.size_mb": 1}
    cases = [
        {"optimizer": "adamw", "precision": "bf16"},
        {"optimizer": "lamb", "precision": "fp16", "optimizer.always_adapt": False, "sharding.stage": 2},
        {"optimizer": "sgd", "optimizer.momentum": 0.9, "sharding.stage": 0},
        {"optimizer": "muon", "precision": "bf16"},
        {"optimizer._target_": "torch.optim.RMSprop", "optimizer.momentum": 0.5},
        test_offload.own(test_offload.Normalised) | {"precision": "bf16"},
        test_offload.own(test_offload.ClampedLamb),
        test_offload.own(test_offload.ClampedMuon),
    ]
    (found,) = on_ranks(1, fake_updates, {"device": "cpu"}, [configure(shared | keys) for keys in cases])
    assert found == [({"cpu"}, {"cuda"}, {("cuda", "cpu"), ("cpu", "cuda")})] * len(cases)


def allocated(config, _, ranks):
    """The bytes that the real build leaves on the GPU and on the host."""
    with fake_rank(ranks) as (world, _):
        job = build_job(config, world, blank=True)
        tensors = [x for x in gc.get_objects() if type(x) is FakeTensor]
        sizes = {"cuda": {}, "cpu": {}, "meta": {}}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            sizes[tensor.device.type][storage._cdata] = storage.nbytes()
        del job  # Only now, since it holds the tensors.
        return sum(sizes["cuda"].values()), sum(sizes["cpu"].values())


def llama_8b(folder):
    shape = yaml.safe_load((Path(conf.__file__).parent / "model/llama_8b.yaml").read_text())
    settings = {"model_type": "llama", "vocab_size": 128_256, "num_hidden_layers": shape["layers"]}
    settings |= {"hidden_size": shape["hidden"], "intermediate_size": shape["ffn"], "tie_word_embeddings": False}
    settings |= {"num_attention_heads": shape["heads"], "num_key_value_heads": shape["kv_heads"]}
    (folder / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 8192}))
    keys = {
        "task._target_": "gacc.recipes.llama.causal_lm",
        "task.model": {"pretrained": str(folder), "init": "random"},
    }
    keys |= {"task.data": {"tokenizer": "bytes", "seq_len": 4096}, "accumulation.micro_batch": 1, "batch.size": 8}
    return keys | ON | {"precision": "bf16", "ops.backend": "torch", "bucket.size_mb": 25}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "more", "on_device", "on_host"),
    [
        (1, {"optimizer": "adamw"}, 6, 12),
        (8, {"optimizer": "lamb", "sharding.stage": 3, "ema.decay": 0.9}, 6, 16),
    ],
    ids=["one GPU", "stage 3"],
)
def test_a_rank_of_llama_8b_allocates_what_the_plan_says(tmp_path, ranks, more, on_device, on_host):
    """`on_device` and `on_host` are the bytes for each parameter, over all the ranks."""
    keys = llama_8b(tmp_path) | more
    ((device_bytes, host_bytes),) = on_ranks(1, allocated, keys | {"device": "cpu"}, ranks)
    config = configure(keys | {"device": "cuda", "slurm.nodes": 1, "slurm.gpus_per_node": ranks})
    plan = predict(config, assume(config))
    stage = plan.stages[config.sharding.stage]
    assert plan.parameters > 8e9
    assert device_bytes == pytest.approx(stage.memory.weights + stage.memory.gradients, rel=0.001)
    assert host_bytes == pytest.approx(stage.offloaded, rel=0.001)
    assert device_bytes * ranks == pytest.approx(on_device * plan.parameters, rel=0.01)
    assert host_bytes * ranks == pytest.approx(on_host * plan.parameters, rel=0.01)
    assert stage.memory.optimizer == 0
    assert stage.memory.total < 70e9


def test_memory_is_pinned_at_its_exact_size_for_as_long_as_any_view_lives():
    runtime = mock.Mock()
    with mock.patch.object(torch.cuda, "cudart", lambda: runtime), mock.patch.object(torch.cuda, "check_error"):
        view = pinned.zeros(5000, torch.bfloat16, CUDA)[10:]
    address = view.data_ptr() - 20
    runtime.cudaHostRegister.assert_called_once_with(address, 10_000, 0)
    assert address % mmap.PAGESIZE == 0 and not view.any()
    runtime.cudaHostUnregister.assert_not_called()
    del view
    runtime.cudaHostUnregister.assert_called_once_with(address)


def test_host_memory_that_cannot_be_registered_is_no_shortage_on_the_gpu():
    runtime = mock.Mock(**{"cudaHostRegister.return_value": 2})  # CUDA's "out of memory".
    with (
        mock.patch.object(torch.cuda, "cudart", lambda: runtime),
        mock.patch.object(torch, "ones", side_effect=RuntimeError("CUDA error: out of memory")) as kernel,
        pytest.raises(MemoryError, match="cannot pin 20,000 more bytes") as error,
    ):
        pinned.zeros(5000, torch.float32, CUDA)
    assert setback.memory_of(error.value) == "host"
    kernel.assert_called_once_with(1, device=CUDA)


@pytest.mark.parametrize(("text", "memory"), [("out of memory", "host"), ("an illegal memory access", None)])
def test_host_memory_that_torch_cannot_pin_is_no_shortage_on_the_gpu(text, memory):
    failing = mock.patch.object(torch, "empty", side_effect=RuntimeError(f"CUDA error: {text}"))
    with failing, pytest.raises((MemoryError, RuntimeError)) as error:
        host_pages.Pool(pinned=True, require_room=lambda size: None).take(1)
    assert setback.memory_of(error.value) == memory


@pytest.mark.gpu
def test_a_gpu_works_on_after_memory_could_not_be_pinned():
    pages = pinned._PinnedPages(-1, 4096)
    pages.pin(CUDA)
    with pytest.raises(MemoryError):
        pages.pin(CUDA)  # CUDA refuses to register it twice.
    assert torch.ones(3, device=CUDA).sum().item() == 3


def after_updates(config, world):
    """The most bytes that the GPU holds up to the end of two updates, and whether all the state is pinned."""
    job = build_job(config, world)
    step, stream = Step(job), job.state.train.stream()
    for done in range(2):
        step.run(next(stream), done)
    job.state.engine.wait()
    state = [x for piece in job.state.shard.pieces for x in (piece.master, *piece.moments.values())]
    return torch.cuda.max_memory_allocated(), all(x.is_pinned() for x in state)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "stage"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("rule", ["gacc.ops.optimizers.AdamW", "gacc.ops.optimizers.Muon", "torch.optim.AdamW"])
def test_a_gpu_peaks_where_the_plan_says(ranks, stage, rule):
    keys = {"task._target_": "gacc.recipes.llama.causal_lm", "task.data": {"tokenizer": "bytes", "seq_len": 64}}
    keys |= {"task.model": {"layers": 24, "hidden": 1024, "heads": 8}, "precision": "bf16", "bucket.size_mb": 25}
    keys |= ON | {"optimizer._target_": rule, "sharding.stage": stage, "batch.size": 4}
    peak, is_pinned = on_ranks(ranks, after_updates, keys)[0]
    config = configure(keys | {"slurm.nodes": 1, "slurm.gpus_per_node": ranks})
    assert is_pinned
    assert peak == pytest.approx(predict(config, assume(config)).stages[stage].memory.total, rel=0.15)
