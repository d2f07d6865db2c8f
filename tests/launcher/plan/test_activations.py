"""The plan's activations under `selective`, `offload.activations` and tiles, beside what a run holds."""

import contextlib
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.footprint import measure
from gacc.launcher.assembly import activations
from gacc.launcher.assembly.job import build_job
from gacc.launcher.model import host_pages, tiles
from gacc.launcher.plan import trace
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.memory_tracker import MemoryTracker
from gacc.launcher.plan.predict import predict
from gacc.launcher.task import TokenWise
from gacc.ops import link
from tests.activations import SMALL_TILES, use_small_tiles
from tests.launcher.training.test_cuda import CUDA, FakeWorld, pretend_gpu
from tests.ranks import configure, on_ranks

pytestmark = pytest.mark.slow

SELECTIVE = {"activation_checkpointing": "selective"}
PARKED = {"offload.activations": True}
GIB = 1 << 30
WIDTH, LAYERS = 1024, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Long:
    """It has no attention, whose choice of a kernel asks a real GPU."""

    def __init__(self, length):
        self.length = length

    def model(self):
        with contextlib.nullcontext() if torch.empty(0).is_meta else CUDA:
            return nn.ModuleList([nn.Embedding(8, WIDTH), *(Block() for _ in range(LAYERS))])

    def blocks(self, model):
        return list(model)[1:]

    def token_wise(self, model):
        return [TokenWise(block.mlp, 4 * WIDTH, self.length, True) for block in self.blocks(model)]

    def dataset(self, split):
        return range(8) if split == "train" else None

    def collate(self, samples, seeds):
        return {"ids": torch.zeros(len(samples), self.length, dtype=torch.int64)}

    def outline(self, samples):
        return self.model(), self.collate(range(samples), None)

    def count(self, batch):
        return 1

    def loss(self, model, batch):
        x = batch["ids"]
        for module in model:
            x = module(x)
        return F.softplus(x).sum()


class ByDevice(MemoryTracker):
    def _count(self, inputs, outputs):
        super()._count(inputs, [x for x in outputs if x.is_cuda])


def after_a_fake_forward(config, _, configs):
    """For each config, the bytes that wait for backward on the GPU, and in pinned memory."""
    found = []
    for each in configs:
        pinned = []
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            pretend_gpu(),
            mock.patch.object(link.Lane, "__init__", lambda lane, _: vars(lane).update(_streams=torch.cpu)),
            mock.patch.object(link.Lane, "_stream", torch.cpu.Stream(), create=True),
            mock.patch.object(activations, "_require_room", pinned.append),
        ):
            job = build_job(each, FakeWorld(CUDA))
            batch = job.root.task.collate([0], None)
            with ByDevice() as memory:
                loss = job.root(batch)
            assert loss.is_cuda and loss.requires_grad
            found.append((memory.live, sum(pinned)))
    return found


def traced(keys):
    """The plan's figures for the config's own stage, and its trace."""
    config = configure(keys)
    traces = []
    record = trace.record
    with mock.patch.object(trace, "record", lambda *args: traces.extend(record(*args)) or traces):
        return predict(config, assume(config)).stages[config.sharding.stage], traces[0]


def test_a_forward_on_fake_cuda_tensors_leaves_what_the_plan_says():
    keys = {"task._target_": f"{__name__}.Long", "batch.size": 1, "ops.backend": "torch", "launch.nproc": 1}
    short, long = keys | {"task.length": 2048}, keys | {"task.length": tiles.LONG}
    cases = [short, short | SELECTIVE, short | SELECTIVE | PARKED, short | PARKED, long, long | PARKED]
    (found,) = on_ranks(1, after_a_fake_forward, short | {"device": "cpu"}, [configure(case) for case in cases])
    # In units of a block's input, with the softplus's input at the end.
    for case, (on_gpu, pinned), units in zip(cases, found, [10, 6, 5, 0, 2, 0], strict=True):
        size = case["task.length"] * WIDTH * 4
        stage, planned = traced(case | {"device": "cuda"})
        assert on_gpu == pytest.approx(planned.kept, rel=0.01), case
        assert on_gpu == pytest.approx((units * LAYERS + 1) * size, rel=0.02), case
        assert pinned == stage.offloaded == (LAYERS * size if "offload.activations" in case else 0)


def measure_in_tiles(config, world, configs):
    use_small_tiles()
    return measure(config, world, configs)


def test_the_peak_of_real_ranks():
    """A CPU rank's own memory has the parked pages too."""
    keys = {"task._target_": "gacc.recipes.llama.causal_lm", "task.model": {"layers": 3, "hidden": 128, "heads": 2}}
    keys |= {"task.data": {"tokenizer": "bytes", "seq_len": 64}, "device": "cpu", "launch.nproc": 1}
    keys |= {"batch.size": 32, "accumulation.micro_batch": 32}
    assert host_pages.SMALL == 32 * 64 * 128 * 4
    for function, cases, sizes in [(measure, [SELECTIVE, PARKED], {}), (measure_in_tiles, [{}, PARKED], SMALL_TILES)]:
        (figures,) = on_ranks(1, function, keys, [configure(keys | case) for case in cases])
        for case, (peak, _) in zip(cases, figures, strict=True):
            with mock.patch.dict(vars(tiles), sizes):
                stage, _ = traced(keys | case)
            assert stage.memory.total + stage.offloaded == pytest.approx(peak, rel=0.05), (case, sizes)


@pytest.mark.parametrize("target", ["llama.causal_lm", "hf.HfTask"])
def test_llama_8b_with_lora_takes_262144_tokens_on_one_80_gb_gpu(tmp_path, target):
    pytest.importorskip("transformers")
    shape = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14336}
    shape |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"max_position_embeddings": 1 << 18}))
    keys = {"task._target_": f"gacc.recipes.{target}", "task.model": {"pretrained": str(tmp_path), "init": "random"}}
    keys |= {"task.data": {"tokenizer": "bytes", "seq_len": 1 << 18}, "lora.rank": 16, "batch.size": 1}
    stage, _ = traced(keys | PARKED | {"device": "cuda", "precision": "bf16", "launch.nproc": 1, "bucket.size_mb": 25})
    assert 20 * GIB < stage.memory.total < 72 * GIB
    assert stage.offloaded == 64 * GIB
