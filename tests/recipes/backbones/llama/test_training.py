"""Runs on several ranks, against `transformers` in one plain process."""

import pytest
import torch

from gacc.recipes.llama import LlamaTask
from tests import ranks
from tests.recipes.backbones.llama.folders import TOKENS, TYPES, keys_of, write
from tests.recipes.samples import load_export, their_loss

transformers = pytest.importorskip("transformers")

STEPS, SIZE, LR, MOMENTUM = 3, 5, 0.02, 0.9
RUN = {"optimizer": "sgd", "optimizer.lr": LR, "optimizer.momentum": MOMENTUM, "optimizer.weight_decay": 0}
RUN |= {"train.steps": STEPS, "batch.size": SIZE, "clip.max_norm": None, "bucket.size_mb": 0.02}
PIPELINE = {"pipeline.stages": 2, "accumulation.steps": 2}
LAYOUTS = {
    **{f"stage {stage}": (2, {"sharding.stage": stage}) for stage in range(4)},
    "recomputed": (2, {"sharding.stage": 3, "activation_checkpointing": True}),
    "pipeline": (2, PIPELINE),
    "pipeline at stage 3": (4, PIPELINE | {"sharding.stage": 3}),
}


def task_of(folder):
    keys = keys_of(folder)
    return LlamaTask(keys["task.model"], keys["task.data"])


def train_plainly(model, task):
    rows, losses = task.dataset("train"), []
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
    for step in range(STEPS):
        batch = task.collate([rows[step * SIZE + index] for index in range(SIZE)], [0] * SIZE)
        optimizer.zero_grad()
        (loss := their_loss(model, batch) / task.count(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    batch = task.collate(list(task.dataset("eval")), [])
    with torch.no_grad():
        accuracy = (model(batch["tokens"]).logits.argmax(-1) == batch["labels"]).float().mean().item()
        scores = [their_loss(model, batch).item() / task.count(batch), accuracy]
        return losses, scores, model(TOKENS).logits


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    found = {}
    for kind, settings in TYPES.items():
        model = write(folder := tmp_path_factory.mktemp(kind), kind, "20KB", **settings)
        found[kind] = folder, train_plainly(model, task_of(folder))
    return found


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_each_type_trains_and_exports_as_transformers_does(references, size, tmp_path):
    cases = [(kind, name, keys) for kind in TYPES for name, (count, keys) in LAYOUTS.items() if count == size]
    results = ranks.train_each(size, [keys_of(references[kind][0]) | RUN | keys for kind, _, keys in cases])
    for (kind, name, _), result in zip(cases, results, strict=True):
        folder, (losses, scores, logits) = references[kind]
        assert result.warnings == [], (kind, name)
        assert result.column("loss") == pytest.approx(losses, abs=1e-4), (kind, name)
        ours = [result.column(score, "eval")[-1] for score in ("eval_loss", "accuracy")]
        assert ours == pytest.approx(scores, abs=1e-4), (kind, name)
        (out := tmp_path / f"{kind} {name}").mkdir()
        task_of(folder).export(result.weights, out)
        exported, _ = load_export(out, "AutoModelForCausalLM")
        assert (exported(TOKENS).logits - logits).abs().max() < 1e-4, (kind, name)


def test_a_random_start_depends_on_the_seed_and_not_on_the_ranks(references):
    folder = references["qwen3"][0]
    keys = keys_of(folder, init="random") | {"train.steps": 1, "optimizer": "sgd", "optimizer.lr": 0}
    same, other = ranks.train_each(3, [keys | {"sharding.stage": 3, "seed": seed} for seed in (1, 2)])
    (alone,) = ranks.train_each(1, [keys | {"seed": 1}])
    torch.testing.assert_close(same.weights, alone.weights, rtol=0, atol=0)
    matrices = [name for name, tensor in alone.weights.items() if tensor.dim() == 2]
    assert matrices and not any(other.weights[name].equal(alone.weights[name]) for name in matrices)


def test_a_truncated_shard_is_named_on_every_rank(tmp_path):
    write(tmp_path, "llama", "20KB")
    last = max(tmp_path.glob("model-*.safetensors"))
    last.write_bytes(last.read_bytes()[:-8])
    for result in ranks.train_all(2, keys_of(tmp_path) | {"pipeline.stages": 2}):
        assert f"cannot read {last}" in result.error
        assert result.rows == []


def blocks_in_stages(task):
    first, last = task.stages(task.blank_model(), 2)
    return [len(first.blocks), len(last.stage.blocks)]


def test_stages_share_the_work_with_the_head():
    task = LlamaTask({"layers": 6, "hidden": 8, "ffn": 512}, {"tokenizer": "bytes", "seq_len": 16})
    assert blocks_in_stages(task) == [3, 3]
    task = LlamaTask({"layers": 6, "hidden": 8, "ffn": 16}, {"tokenizer": "bytes", "seq_len": 16})
    assert blocks_in_stages(task) == [4, 2]
