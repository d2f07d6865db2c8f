import math

import pytest
import torch
from torch import nn

from gacc.launcher.errors import InputError
from gacc.recipes.bert import BertTask

MODEL = {"layers": 2, "hidden": 16, "heads": 2, "dropout": 0.0}


@pytest.fixture(scope="module")
def task():
    return BertTask(MODEL, {"seq_len": 16})


def batch(task, indices):
    return task.collate([task.dataset("train")[i] for i in indices], list(indices))


def test_the_loss_is_a_sum_that_starts_at_chance(task):
    model = task.model()
    whole, parts = batch(task, range(5)), [batch(task, range(2)), batch(task, range(2, 5))]
    assert task.count(whole) == sum(map(task.count, parts)) == 10
    torch.testing.assert_close(task.loss(model, whole), sum(task.loss(model, part) for part in parts))
    assert task.loss(model, whole).item() / 10 == pytest.approx(math.log(task.corpus.vocab_size), abs=0.2)


def test_accuracy_counts_the_right_guesses(task):
    model, data = task.model(), batch(task, range(4))
    guess = data["labels"][0, 0]
    model.head.decoder.bias.data[guess] = 100
    assert task.metrics(model, data) == {"masked_accuracy": (data["labels"] == guess).sum()}


def test_the_loss_reads_no_value_on_the_host(task):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    model = task.model().to("meta")
    task.loss(model, {name: tensor.to("meta") for name, tensor in batch(task, range(2)).items()}).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_with_fp32_norms(task, dtype):
    model, data = task.model(), batch(task, range(2))
    expected = task.loss(model, data)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.to(dtype)
    with torch.autocast("cpu", dtype):
        loss = task.loss(model, data)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_plan_says_that_the_text_is_a_demo(task):
    lines = task.describe()
    assert "demo text" in lines["text"]
    assert f"{task.corpus.frequency_loss():.4f}" in lines["baseline"]


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"heads": 3}, {}, "model.heads=3"),
        ({"layers": 0}, {}, "model.layers=0"),
        ({}, {"seq": 5}, "data.seq=5.*seq_len"),
        ({}, {"seq_len": 2}, "data.seq_len=2.*3 or more"),
    ],
)
def test_bad_arguments_are_named(model, data, message):
    with pytest.raises(InputError, match=message):
        BertTask(MODEL | model, data)
