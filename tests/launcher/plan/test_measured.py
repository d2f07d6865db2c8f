"""The plan beside what real gloo ranks hold and send."""

from pathlib import Path

import pytest

from benchmarks.footprint import measure
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from tests.ranks import configure, on_ranks

pytestmark = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes in /proc/self/io")

HIERARCHY = {"groups.hierarchical": True, "sharding.group_size": 2}


def keys(task, ranks, more):
    return {
        "task._target_": f"gacc.recipes.{task.lower()}.{task}Task",
        "task.model": {"layers": 3, "hidden": 128, "heads": 2, "dropout": 0.0},
        "task.data": {"tokenizer": "bytes", "seq_len": 16},
        "device": "cpu",
        "launch.nproc": ranks,
        "batch.size": 4 * ranks,
        "accumulation.micro_batch": 2,
        "bucket.size_mb": 0.4,
    } | more


def compare(task, ranks, cases, tolerance=0.02):
    configs = [configure(keys(task, ranks, case)) for case in cases]
    figures = on_ranks(ranks, measure, keys(task, ranks, {}), configs)[0]
    for case, config, (peak, sent) in zip(cases, configs, figures, strict=True):
        planned = predict(config, assume(config)).stages[config.sharding.stage]
        assert planned.wire == pytest.approx(sent, rel=tolerance), case
        assert planned.memory.total == pytest.approx(peak, rel=0.15), case


def keeping(keep):
    """Four micro-batches, which is more than the plan plays."""
    return {"sharding.stage": 3, "sharding.keep_gathered": keep, "accumulation.micro_batch": 1, "batch.size": 8}


def test_every_stage():
    compare("Gpt", 2, [*({"sharding.stage": stage} for stage in range(4)), keeping("update")])


@pytest.mark.slow
def test_muon():
    compare("Gpt", 2, [{"sharding.stage": stage, "optimizer": "muon"} for stage in (0, 1, 3)])


@pytest.mark.slow
def test_a_torch_optimizer_and_a_moving_average():
    rules = {0: "NAdam", 1: "Adafactor", 3: "RMSprop"}
    cases = [{"sharding.stage": stage, "optimizer._target_": f"torch.optim.{rule}"} for stage, rule in rules.items()]
    compare("Gpt", 2, [*cases, {"ema.decay": 0.9}])


@pytest.mark.slow
def test_precisions_pipelines_and_recomputing():
    cases = [
        {"sharding.stage": 0, "optimizer": "lamb", "bucket.direct": False, "ops.fused": False},
        {"sharding.stage": 1, "precision": "bf16", "accumulation.dtype": "bf16", "optimizer": "sgd"},
        {"sharding.stage": 2, "bucket.reduce_dtype": "bf16", "groups.reduce": 3},
        {"sharding.stage": 2, "groups.compute_stream": True},
        {"sharding.stage": 3, "precision": "bf16"},
        {"sharding.stage": 3, "activation_checkpointing": True, "batch.size": 64, "accumulation.micro_batch": 32},
        {"pipeline.stages": 2, "batch.size": 61, "accumulation.micro_batch": 16},
        {"pipeline.stages": 2, "pipeline.schedule": "gpipe", "batch.size": 64, "accumulation.micro_batch": 16},
    ]
    compare("Bert", 2, cases)


@pytest.mark.slow
def test_an_offloaded_optimizer():
    """The profiler does not see the host's state, which is mapped apart from torch's allocator."""
    cases = [
        {"sharding.stage": 1, "ema.decay": 0.9},
        {"sharding.stage": 3, "precision": "bf16"},
        {"sharding.stage": 2, "optimizer": "muon"},
        {"sharding.stage": 0, "optimizer._target_": "torch.optim.NAdam"},
    ]
    compare("Gpt", 2, [case | {"offload.optimizer": True} for case in cases])


@pytest.mark.slow
def test_kept_weights():
    compare("Gpt", 2, [keeping("backward"), keeping("update") | {"precision": "bf16", "lora.rank": 4}])
    compare("Gpt", 4, [keeping("backward") | {"pipeline.stages": 2}])


@pytest.mark.slow
def test_the_measured_peak_repeats():
    """In bf16 the first weights travel as fp32 copies, which gloo's thread could free unseen by the profiler."""
    case = keys("Bert", 2, {"precision": "bf16", "accumulation.dtype": "bf16", "optimizer": "sgd"})
    peaks = [peak for peak, _ in on_ranks(2, measure, case, [configure(case)] * 6)[0]]
    assert max(peaks) == pytest.approx(min(peaks), rel=0.01)


@pytest.mark.slow
def test_groups():
    cases = [
        *(HIERARCHY | {"sharding.stage": stage} for stage in range(4)),
        {"sharding.group_size": 2},
        {"sharding.group_size": 2, "optimizer": "muon", "optimizer.ns_dtype": "bf16"},
        {"sharding.stage": 0, "pipeline.stages": 2},
        {"sharding.stage": 2, "pipeline.stages": 2},
    ]
    compare("Gpt", 4, cases)


@pytest.mark.slow
def test_context_and_tensor_parallelism():
    llama = {"task.model": {"layers": 5, "hidden": 128, "heads": 4, "kv_heads": 2}, "batch.size": 4}
    llama |= {"task.data": {"tokenizer": "bytes", "seq_len": 255}}
    cases = [
        {"parallel.context": 2, "sharding.stage": 3, "activation_checkpointing": True},
        {"parallel.tensor": 2, "optimizer": "muon"},
    ]
    compare("Llama", 2, [llama | case for case in cases], tolerance=0.01)
