"""Muon on real ranks, against `torch.optim.Muon` and `torch.optim.AdamW` in one process."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch

from gacc.launcher.assembly.instantiate import make_model, make_task
from gacc.launcher.errors import InputError
from gacc.launcher.plan.hardware import assume
from gacc.launcher.plan.predict import predict
from gacc.ops import muon, whole
from tests import ranks
from tests.launcher.checkpoint.runs import go, go_each, rows, saved
from tests.toys import Awkward

LLAMA = {
    "task._target_": "gacc.recipes.llama.LlamaTask",
    "task.model": {"layers": 3, "hidden": 24, "heads": 4, "kv_heads": 2, "ffn": 40},
    "task.data": {"path": str(Path(__file__).parents[3] / "LICENSE"), "tokenizer": "bytes", "seq_len": 8},
    "bucket.size_mb": 0.01,
}
MUON = {"optimizer": "muon", "optimizer.lr": 0.01, "clip.max_norm": 0.5}
OTHERWISE = {
    "optimizer.momentum": 0.8,
    "optimizer.ns_steps": 3,
    "optimizer.adamw": ["v_proj"],
    "optimizer.betas": [0.7, 0.9],
    "optimizer.eps": 1e-3,
    "optimizer.weight_decay": 0.5,
    "optimizer.no_decay": ["gate"],
    "optimizer.lr_multipliers": {"layers.1": 0.3},
}
JOBS = {"llama": LLAMA, "other settings": LLAMA | OTHERWISE, "lora": LLAMA | {"lora.rank": 2}, "awkward": {}}


class Shared(Awkward):
    """The first and the last block have one matrix between them."""

    def model(self):
        model = super().model()
        model.blocks[2] = type(model.blocks[0])(13)
        model.blocks[2].up.weight = model.blocks[0].up.weight
        return model


def plainly(keys, in_fp32=True):
    """The losses, and the weights before and after."""
    config = ranks.configure(MUON | keys)
    options, task = config.optimizer, make_task(config)
    model, samples, size = make_model(task, config.seed, config.lora), task.dataset("train"), config.batch.size
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    first, groups, losses = {name: p.detach().clone() for name, p in named.items()}, {True: [], False: []}, []
    for name, p in named.items():
        is_matrix = p.dim() == 2 and ("layers." in name or "blocks." in name)
        rate = options.lr * next((x for part, x in options.lr_multipliers.items() if part in name), 1)
        decay = options.weight_decay * (p.dim() > 1 and not any(part in name for part in options.no_decay))
        group = {"params": [p], "lr": rate, "weight_decay": decay}
        groups[is_matrix and not any(part in name for part in options.adamw)].append(group)
    own = {"momentum": options.momentum, "ns_steps": options.ns_steps, "adjust_lr_fn": "match_rms_adamw"}
    optimizers = [torch.optim.Muon(groups[True], **own)]
    optimizers += [torch.optim.AdamW(groups[False], betas=options.betas, eps=options.eps)] if groups[False] else []
    for start in range(0, config.train.steps * size, size):
        batch = task.collate([samples[i % len(samples)] for i in range(start, start + size)], [0] * size)
        model.zero_grad()
        (loss := task.loss(model, batch) / task.count(batch)).backward()
        torch.nn.utils.clip_grad_norm_(named.values(), config.clip.max_norm)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone) if in_fp32 else contextlib.nullcontext():
            for optimizer in optimizers:
                optimizer.step()
        losses.append(loss.item())
    return losses, first, {name: p.detach() for name, p in named.items()}


@functools.cache
def reference(job):
    return plainly(JOBS[job])


def gap(weights, expected):
    """The largest distance of a tensor from the reference, as a share of how far the reference moved it."""
    _, first, last = expected
    return max(((weights[n] - last[n]).norm() / ((last[n] - first[n]).norm() + 1e-9)).item() for n in last)


def assert_matches(result, expected, case=None):
    assert result.column("loss") == pytest.approx(expected[0], rel=1e-5), case
    assert gap(result.weights, expected) < 1e-3, case


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_stage_matches_torch(size):
    cases = [(job, {"sharding.stage": stage}) for job in JOBS for stage in {1: [0, 3], 2: [0, 2], 3: [1, 3]}[size]]
    cases += [("llama", {"scaler": scaler, "sharding.stage": 2}) for scaler in ("static", "dynamic")]
    cases += [(job, {"pipeline.stages": size, "accumulation.steps": 2}) for job in JOBS if size > 1]
    cases += [("awkward", {"ops.backend": "triton", "sharding.stage": 1})]
    results = ranks.train_each(size, [MUON | JOBS[job] | keys for job, keys in cases])
    for (job, keys), result in zip(cases, results, strict=True):
        assert_matches(result, reference(job), (job, keys))


def in_small_rounds(job):
    whole.ROUND = 1
    return recorded(job)


def recorded(job):
    batches, orthogonalise = [], muon.orthogonalise
    muon.orthogonalise = lambda x, steps: batches.append(tuple(x.shape)) or orthogonalise(x, steps)
    return batches


@pytest.mark.parametrize(
    ("size", "keys"),
    [
        (2, {"sharding.stage": 0}),
        (3, {"sharding.stage": 3}),
        pytest.param(4, {"sharding.group_size": 2}, marks=pytest.mark.slow),
        pytest.param(4, {"sharding.stage": 3, "sharding.group_size": 2}, marks=pytest.mark.slow),
        pytest.param(4, {"sharding.stage": 3, "pipeline.stages": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_matrix_is_worked_on_once_in_many_rounds_and_keeps_only_a_momentum(size, keys):
    results = ranks.train_all(size, MUON | LLAMA | keys, in_small_rounds)
    for result in results:
        assert_matches(result, reference("llama"))
    counts = [sum(shape[0] for shape in result.seen) for result in results]
    assert sum(counts) == 4 * 3 * 7
    assert min(counts) > 0
    kinds = {key.rpartition("/")[2] for key in results[0].moments if "_proj" in key}
    assert kinds == {"momentum"} and "model.norm.weight/momentum" not in results[0].moments


def test_matrices_of_one_shape_are_one_batch():
    assert sorted(ranks.train(1, MUON | LLAMA | {"train.steps": 1}, recorded).seen) == [
        (3, 24, 40), (6, 12, 24), (6, 24, 24), (6, 40, 24)
    ]  # fmt: skip


def test_stages_that_share_a_matrix_keep_the_same_bits():
    keys = {"task._target_": f"{__name__}.Shared"}
    assert_matches(ranks.train(2, MUON | keys | {"pipeline.stages": 2}), plainly(keys))


def test_low_precision_iterates_in_bf16_unless_told_otherwise():
    low = {"precision": "bf16"}
    runs = [low, low | {"optimizer.ns_dtype": "bf16"}, low | {"optimizer.ns_dtype": "fp32"}]
    runs += [{"optimizer.ns_dtype": "bf16"}, {"precision": "fp16", "scaler": "dynamic", "scaler.scale": 2.0**10}]
    auto, bf16, fp32, only_iterations, fp16 = ranks.train_each(2, [MUON | LLAMA | keys for keys in runs])
    name = "model.layers.0.mlp.up_proj.weight"
    assert auto.weights[name].equal(bf16.weights[name]) and not auto.weights[name].equal(fp32.weights[name])
    assert auto.working[name].equal(auto.weights[name].bfloat16())
    assert 1e-3 < gap(only_iterations.weights, reference("llama")) < 0.2
    assert gap(only_iterations.weights, plainly(LLAMA, in_fp32=False)) < 0.2
    for result in (auto, fp16):
        assert result.column("loss") == pytest.approx(reference("llama")[0], rel=5e-3)


def test_a_resume_on_other_layouts_matches_torch(tmp_path):
    keys = MUON | LLAMA
    go(3, tmp_path, keys | {"train.steps": 1, "sharding.stage": 3})
    same, moved, adamw = go_each(
        2,
        [
            (tmp_path, keys | {"train.steps": 3, "pipeline.stages": 2}),
            (tmp_path, keys | {"optimizer.adamw": ["v_proj"]}),
            (tmp_path, keys | {"optimizer": "adamw"}),
        ],
    )
    assert same.step == 3
    assert isinstance(moved, InputError) and "v_proj.weight" in str(moved) and "optimizer.adamw" in str(moved)
    assert isinstance(adamw, InputError)
    go(1, tmp_path, keys)
    assert [row["loss"] for row in rows(tmp_path) if row["kind"] == "train"] == pytest.approx(reference("llama")[0])
    assert gap({key.removeprefix("weights/"): x for key, x in saved(tmp_path).items()}, reference("llama")) < 1e-3


def test_the_plan_says_which_rule_takes_what_and_counts_one_moment_for_a_matrix():
    config = ranks.configure(MUON | LLAMA | {"optimizer.adamw": ["v_proj"], "launch.nproc": 2})
    plan, matrices = predict(config, assume(config)), 3 * 24 * (2 * 24 + 12 + 3 * 40)
    assert plan.lines["Muon takes"].startswith(f"{matrices:,} parameters in 18 tensors:\nmodel.layers.*.self_attn.q")
    assert all(name in plan.lines["AdamW takes"] for name in ("embed_tokens", "v_proj", "model.norm"))
    assert plan.checkpoint == 12 * plan.parameters - 4 * matrices


def test_with_no_matrix_left_it_is_adamw_and_says_so():
    common = {"optimizer.weight_decay": 0.1}
    ours, adamw = ranks.train_each(1, [common | {"optimizer": "muon", "optimizer.adamw": ["*", "lost"]}, common])
    torch.testing.assert_close(ours.weights, adamw.weights, rtol=0, atol=0)
    assert ours.summary["Muon takes"] == "nothing"
    assert ["'lost' matches no" in ours.warnings[0], "Muon takes no tensor" in ours.warnings[1]] == [True, True]
