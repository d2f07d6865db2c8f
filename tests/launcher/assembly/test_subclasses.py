"""A subclass of a shipped task with its own `loss` has a meta build, and trains as it did with the whole model."""

import copy
import json
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from gacc.recipes.gpt import GptTask
from gacc.recipes.llama import LlamaTask
from tests.cli import gacc_here
from tests.ranks import train_each


def cross_entropy(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")


class OwnLoss(GptTask):
    """Adds the term that `way` names to its parent's loss."""

    def __init__(self, model, data, way):
        super().__init__(model, data)
        self.way = way
        self.notes = SimpleNamespace(anchors=[], losses=[], view=None)

    def loss(self, model, batch):
        term = getattr(self, self.way)(model, batch)
        return super().loss(model, batch) + term

    def nothing(self, model, batch):
        return 0

    def head(self, model, batch):
        return model.head.decoder.weight.square().sum()

    def block_weight(self, model, batch):
        return model.blocks[1].feed_forward.up.weight.square().sum()

    def penalty(self, model, batch):
        return sum(parameter.square().sum() for parameter in model.parameters())

    def twice(self, model, batch):
        return cross_entropy(model(batch["tokens"]), batch)

    def dropped(self, model, batch):
        return cross_entropy(F.dropout(model(batch["tokens"]), 0.3, model.training), batch)

    def logged(self, model, batch):
        term = self.head(model, batch)
        self.notes.losses.append(term.item())
        return term

    def anchored(self, model, batch):
        if not self.notes.anchors:
            self.notes.anchors.extend(parameter.detach().clone() for parameter in model.parameters())
        return sum(
            (p - anchor).square().sum() for p, anchor in zip(model.parameters(), self.notes.anchors, strict=True)
        )

    def copied(self, model, batch):
        if not hasattr(self, "teacher"):
            self.teacher = copy.deepcopy(model).requires_grad_(False)
        return (model(batch["tokens"]) - self.teacher(batch["tokens"])).square().sum()

    def kept_view(self, model, batch):
        if self.notes.view is None:
            self.notes.view = model.blocks[0].feed_forward.up.weight.detach()[:3]
        return self.notes.view.square().sum()

    def head_for_some(self, model, batch):
        return self.head(model, batch) if batch["tokens"][0, 0] % 2 else 0

    def lookup_in_training(self, model, batch):
        if model.training and batch["tokens"][0, 0] % 2:
            return model.embeddings.tokens(batch["labels"]).square().sum()
        return 0

    def twice_for_some(self, model, batch):
        return self.twice(model, batch) if batch["tokens"][0, 0] % 2 else 0

    def drawn(self, model, batch):
        random.random()
        return 0


class WholeModel(OwnLoss):
    def model(self):
        return super().model()


@pytest.fixture
def keys(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"a {a} fox saw a {b} dog. " for a in "abcd" for b in "wxyz"))
    return {
        "task.model": {"layers": 2, "hidden": 16, "heads": 2, "dropout": 0.0},
        "task.data": {"path": str(text), "seq_len": 8, "tokenizer": "bytes"},
        "optimizer": "sgd",
        "optimizer.lr": 0.1,
        "train.steps": 2,
        "accumulation.micro_batch": 2,
        "bucket.size_mb": 1,
    }


def meta_and_whole(keys, cases):
    """For each way and stage, the results of the meta build and of the whole model."""
    runs = [
        keys | {"task._target_": f"{__name__}.{kind}", "task.way": way, "sharding.stage": stage}
        for way, stage in cases
        for kind in ("OwnLoss", "WholeModel")
    ]
    results = train_each(2, runs)
    return dict(zip(cases, zip(results[::2], results[1::2], strict=True), strict=True))


SHARDED = "stage 3, 2 blocks over 2 ranks; matrices outside them: 2"
STEADY = {
    "nothing": SHARDED,
    "head": SHARDED,
    "block_weight": SHARDED,
    "twice": SHARDED,
    "dropped": SHARDED,
    "kept_view": SHARDED,
    "penalty": "stage 3, 0 blocks",
    "anchored": "stage 3, 0 blocks",
    "copied": "stage 3, 0 blocks",
}
UNSTEADY = ["logged", "head_for_some", "lookup_in_training", "twice_for_some", "drawn"]


def test_a_loss_that_depends_on_the_data_keeps_the_layout_of_a_whole_model(keys):
    ((meta, whole),) = meta_and_whole(keys, [("twice_for_some", 3)]).values()
    assert meta.summary == whole.summary
    torch.testing.assert_close(meta.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.slow
def test_unusual_losses_train_at_stage_3(keys):
    for (way, _), (meta, whole) in meta_and_whole(keys, [(way, 3) for way in (*STEADY, *UNSTEADY)]).items():
        assert meta.summary["sharding"].startswith(STEADY.get(way, whole.summary["sharding"])), way
        assert meta.column("loss") == pytest.approx(whole.column("loss"), rel=1e-6), way
        torch.testing.assert_close(meta.weights, whole.weights, rtol=0, atol=1e-6 if way in STEADY else 0, msg=way)
        assert set(meta.warnings) <= set(whole.warnings), way


@pytest.mark.slow
def test_below_stage_3_the_results_are_bit_identical(keys):
    cases = [(way, stage) for way in ("head", "block_weight", "penalty", "twice", "dropped") for stage in range(3)]
    for case, (meta, whole) in meta_and_whole(keys, cases).items():
        assert meta.column("loss") == whole.column("loss"), case
        torch.testing.assert_close(meta.weights, whole.weights, rtol=0, atol=0, msg=str(case))


class Doubled(LlamaTask):
    def loss(self, model, batch):
        return 2 * super().loss(model, batch)


@pytest.mark.slow
def test_llama_8b_starts_in_the_host_memory_of_its_parent(tmp_path, monkeypatch):
    def plan(*words):
        line = "plan +recipe=llama model=llama_8b launch.nproc=8 sharding.stage=3 --gpu h100 --json"
        done = gacc_here(*line.split(), "data.tokenizer=null", "data.vocab_size=128256", *words)
        assert done.status == 0, done.err
        return json.loads(done.out)

    monkeypatch.chdir(tmp_path)
    parent, subclass = plan(), plan(f"task._target_={__name__}.Doubled")
    assert subclass["host_bytes_per_node"]["start"] == parent["host_bytes_per_node"]["start"] < 2**30
    assert subclass["memory_bytes_per_rank"] == pytest.approx(parent["memory_bytes_per_rank"], rel=1e-4)
