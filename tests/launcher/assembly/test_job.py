import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.cli import gacc_forked
from tests.ranks import train
from tests.reference import assert_same_run, reference
from tests.toys import Awkward, Marked

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
def test_a_class_from_outside_plugs_into_every_slot(tmp_path):
    arguments = [
        "--config-dir",
        EXAMPLES / "own_strategy",
        "+recipe=own_strategies",
        "launch.nproc=2",
        "run.dir=run",
    ]
    done = gacc_forked("train", *arguments, "train.steps=9", cwd=tmp_path)
    assert done.status == 0, done.err
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert rows[8]["loss"] < rows[0]["loss"] - 0.2
    assert (rows[8]["lr"], rows[8]["loss_scale"]) == (pytest.approx(2e-3 / 3), 256)
    assert float((tmp_path / "run/last-loss.txt").read_text()) == rows[8]["loss"]
    for sign in ("SignMomentum", "2 micro-batches x at most 12", "stage 2"):
        assert sign in done.out
    assert int(done.out.split("buckets")[1].split(",")[0].strip(" :")) > 20


@pytest.mark.slow
def test_a_class_from_outside_orders_a_pipeline(tmp_path):
    arguments = ["--config-dir", EXAMPLES / "own_strategy", "+recipe=own_strategies", "launch.nproc=2", "train.steps=2"]
    arguments += ["pipeline.stages=2", "pipeline._target_=my_strategies.ForwardsFirst"]
    done = gacc_forked("train", *arguments, cwd=tmp_path)
    assert done.status == 0, done.err
    assert "2 stages, idle 25%" in done.out


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


class Faulty(Awkward):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "attribute":
            self.model = nn.Linear(1, 1)

    def dataset(self, split):
        odd = {"empty": [], "stream": iter(range(3)), "columns": {"ids": [1]}, "iterable": Stream()}
        return odd.get(self.fault, range(9))

    def blocks(self, model):
        return [model.blocks] if self.fault == "list" else model.blocks

    def metrics(self, model, batch):
        odd = {"bare metric": 1.0, "vector metric": {"hits": batch["samples"]}, "named step": {"step": 1}}
        return odd.get(self.fault, {})

    def model(self):
        model = super().model()
        if self.fault == "aliased":
            model.head.weight = nn.Parameter(model.embed.weight.data)
        model.requires_grad_(self.fault != "frozen")
        return {"double": model.double, "none": lambda: None}.get(self.fault, lambda: model)()

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.fault == "slope":
            torch.autograd.grad(loss, model.zeros, retain_graph=True)
        return {"vector": loss.expand(2), "detached": loss.detach()}.get(self.fault, loss)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("empty", "has no samples"),
        ("stream", "needs len()"),
        ("columns", "is a dict. It needs len()"),
        ("iterable", "is a Stream. It needs len()"),
        ("attribute", "`model` must be a method"),
        ("list", "holds a ModuleList"),
        ("detached", "No parameter of the model got a gradient"),
        ("slope", "torch.enable_grad()"),
        ("bare metric", "metrics returned float"),
        ("vector metric", "metric hits is of shape (7,)"),
        ("named step", "cannot be named 'step'"),
        ("none", "returned NoneType"),
        ("frozen", "nothing to train"),
        ("double", "torch.float64"),
        ("aliased", "embed.weight and head.weight are two parameters over the same memory"),
        ("vector", "returned a tensor of shape (2,)"),
    ],
)
def test_a_faulty_task_is_told_what_is_wrong(fault, message):
    assert message in train(1, {"task._target_": f"{__name__}.Faulty", "task.fault": fault}, fails=True).error


class Namesakes(Awkward):
    tokens, blocks, metrics, describe, flops_per_token = torch.zeros(3), 2, ("loss",), "text", 6


def test_an_attribute_with_an_optional_methods_name_is_left_alone():
    keys = {"task._target_": f"{__name__}.Namesakes", "task.held_out": 2, "optimizer": "sgd"}
    assert_same_run(train(1, keys), reference(keys))


class OddBuffers(Awkward):
    def model(self):
        model = super().model()
        model.register_buffer("edges", torch.eye(3).to_sparse(), persistent=False)
        model.register_buffer("cache", torch.zeros(1), persistent=False)
        model.register_buffer("rows", torch.rand(3, generator=torch.Generator().manual_seed(os.getpid())).expand(2, 3))
        return model

    def loss(self, model, batch):
        model.cache = torch.zeros(len(batch["ids"]))
        return super().loss(model, batch)


def test_sparse_expanded_and_growing_buffers():
    result = train(2, {"task._target_": f"{__name__}.OddBuffers", "task.held_out": 3, "eval.every": 2})
    assert result.column("step", "eval") == [2, 4]  # `train` has compared the ranks' `rows`.


class Asked(Marked):
    calls = 0

    def vocabulary(self, model):
        self.calls += 1
        return super().vocabulary(model)


def vocabulary_calls(job):
    return job.root.task.calls, "token rows" in job.summary


def test_the_vocabulary_is_asked_for_once():
    keys = {"task._target_": f"{__name__}.Asked", "lora.rank": 2, "train.steps": 1}
    assert train(1, keys, vocabulary_calls).seen == (1, True)


def test_a_class_that_lacks_a_method_is_told_which():
    assert "has no rate" in train(1, {"schedule._target_": f"{__name__}.Empty"}, fails=True).error


class Empty:
    pass


class Senseless(Awkward):
    scale, update = 0.0, None

    def rate(self, peak, step, steps):
        return float("nan")

    def split(self, samples, ranks):
        return [[samples / ranks]] * ranks

    def collate(self, samples, seeds):
        return None


@pytest.mark.parametrize(
    ("slot", "message"),
    [
        ("scaler", "`scale` is 0.0"),
        ("schedule", "gave nan"),
        ("accumulation", "whole numbers"),
        ("task", "collate returned None"),
    ],
)
def test_a_senseless_result_names_its_slot(slot, message):
    assert message in train(1, {f"{slot}._target_": f"{__name__}.Senseless"}, fails=True).error


def test_a_logger_that_lacks_a_method_is_told_which(tmp_path):
    done = gacc_forked("train", "task._target_=a.B", "logger._target_=io.StringIO", cwd=tmp_path)
    assert (done.status, "has no open" in done.err) == (2, True), done.err


class Unseeded(Awkward):
    def model(self):
        torch.seed()
        model = super().model()
        model.register_buffer("table", torch.rand(3) > 0.5)
        return model


@pytest.mark.parametrize("stage", [0, 3])
def test_ranks_start_from_the_same_weights_and_buffers(stage):
    result = train(2, {"task._target_": f"{__name__}.Unseeded", "train.steps": 1, "sharding.stage": stage})
    assert result.weights["table"].dtype == torch.bool  # `train` has compared the ranks.


def is_deterministic(job):
    return torch.are_deterministic_algorithms_enabled()


def test_deterministic_reaches_torch():
    assert train(1, {"deterministic": True, "train.steps": 1}, is_deterministic).seen is True


def decoder_calls(job):
    calls, decoder = [], job.root.model.head.decoder
    # A hook on the decoder itself would turn the fused loss off.
    nn.modules.module.register_module_forward_hook(
        lambda module, *_: calls.append(module is decoder and torch.is_grad_enabled())
    )
    return calls


@pytest.mark.parametrize("task", ["bert.BertTask", "gpt.GptTask"])
def test_fused_layers_change_no_result_and_one_key_turns_them_off(tmp_path, task):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"a {a} fox saw a {b} dog. " for a in "abcd" for b in "wxyz"))
    keys = {"task._target_": f"gacc.recipes.{task}", "optimizer": "sgd", "optimizer.lr": 0.1, "train.steps": 2}
    keys |= {"task.model": {"layers": 1, "hidden": 16, "dropout": 0.0}, "batch.size": 2, "bucket.size_mb": 1}
    keys |= {"task.data": {"path": str(text), "seq_len": 8, "tokenizer": "bytes"}}
    plain = train(1, keys | {"ops.fused": False}, decoder_calls)
    assert any(plain.seen)
    for backend in ("torch", "triton"):
        fused = train(1, keys | {"ops.backend": backend}, decoder_calls)
        assert not any(fused.seen)
        assert_same_run(fused, plain)
