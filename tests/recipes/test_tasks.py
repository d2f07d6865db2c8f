"""What holds for every task on gacc's own models."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gacc.launcher.errors import InputError
from gacc.ops import fused
from gacc.recipes.backbones.stack import Costs, balance
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from tests.recipes.samples import first_batch, randomised, reviews, write_rows, write_text

MODEL = {"layers": 3, "hidden": 16, "heads": 2, "dropout": 0.0}
TASKS = [BertTask, GptTask, classifier]


@pytest.fixture(scope="module", params=TASKS)
def task(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    labelled = request.param is classifier
    path = write_rows(folder / "rows.jsonl", reviews(60, 0)) if labelled else write_text(folder / "text.txt")
    return request.param(MODEL, {"path": path, "seq_len": 16})


def test_the_loss_is_a_sum_that_starts_at_chance(task):
    model, whole = task.model(), first_batch(task, 5)
    classes = 2 if task.objective.style == "labelled" else task.vocab_size()
    assert task.loss(model, whole).item() / task.count(whole) == pytest.approx(math.log(classes), abs=0.2)
    parts = [task.collate([task.dataset("train")[index]], [index]) for index in range(5)]
    assert task.count(whole) == sum(map(task.count, parts))
    assert task.tokens(whole) == sum(map(task.tokens, parts)) <= 5 * 16
    randomised(model)
    torch.testing.assert_close(task.loss(model, whole), sum(task.loss(model, part) for part in parts))


def test_accuracy_counts_the_right_guesses(task):
    model, batch = randomised(task.model()), first_batch(task)
    batch["labels"] = model(**{name: x for name, x in batch.items() if name != "labels"}).argmax(-1)
    batch["labels"].view(-1)[0] ^= 1
    name = "masked_accuracy" if task.objective.style == "masked" else "accuracy"
    assert task.metrics(model, batch) == {name: task.count(batch) - 1}
    assert task.perplexity == (task.objective.style != "labelled")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_stages_chain_to_the_loss(task, count):
    model, batch = randomised(task.model()), first_batch(task)
    *early, last = stages = task.stages(model, count)
    assert len(stages) == count
    assert {p for stage in stages for p in stage.parameters()} == set(model.parameters())
    hidden = None
    for stage in early:
        hidden = stage(hidden, batch)
    assert torch.equal(last(hidden, batch), task.loss(model, batch))
    assert last.metrics(hidden, batch) == task.metrics(model, batch)


def test_a_model_takes_its_whole_batch_and_no_other_field(task):
    model, batch = randomised(task.model()), first_batch(task)
    torch.testing.assert_close(model(**batch), task.loss(model, batch))
    with pytest.raises(TypeError, match="takes no `packing`"):
        model(**batch, packing=None)


def test_stages_are_balanced_and_each_has_a_block():
    assert balance(12, 4, Costs(1, 1, 0)) == [3, 3, 3, 3]
    assert balance(12, 4, Costs(1, 1, 3)) == [3, 4, 4, 1]
    assert balance(4, 2, Costs(1, 1, 100)) == [3, 1]
    with pytest.raises(InputError, match=r"2 layers.*pipeline.stages=2 or fewer"):
        balance(2, 3, Costs(1, 1, 1))


def test_flops_are_those_that_torch_counts(task):
    model, batch = task.outline(2)
    # The counter does not know `addmm_`, which the fused loss uses.
    with fused.using("plain"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        task.loss(model, batch).backward()
    # The plain form of attention also computes the half that a causal kernel leaves out.
    unseen = 12 * 3 * 16 * 7.5 if task.objective.style == "causal" else 0
    assert task.flops_per_token(model) + unseen == pytest.approx(counter.get_total_flops() / 32, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_with_fp32_norms(task, dtype):
    model, batch = task.model(), first_batch(task, 2)
    expected = task.loss(model, batch)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.to(dtype)
    with torch.autocast("cpu", dtype):
        loss = task.loss(model, batch)
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.01, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_an_outline_has_the_keys_and_types_of_a_real_batch(task):
    real, (_, made_up) = first_batch(task, 3), task.outline(3)
    real.pop("non_pad_indices", None)  # An outline has no padding.
    assert {k: (x.dtype, x.dim()) for k, x in made_up.items()} == {k: (x.dtype, x.dim()) for k, x in real.items()}
    assert task.count(made_up) == task.count(real)


@pytest.mark.parametrize("make", TASKS)
def test_an_outline_reads_no_text_and_its_loss_no_value(make, tmp_path):
    task = make(MODEL, {"path": str(tmp_path / "absent.jsonl"), "seq_len": 16})
    with FakeTensorMode():
        model, batch = task.outline(3)
        task.loss(model, batch).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_computing_only_some_positions_changes_neither_logits_nor_gradients():
    some = randomised(BertTask(MODEL, {}).outline(1)[0]).double()
    every = copy.deepcopy(some)
    tokens, positions = torch.randint(50, (2, 9)), torch.tensor([[1, 4], [2, 7]])
    logits, expected = some(tokens, predict_indices=positions), every(tokens)[torch.arange(2)[:, None], positions]
    torch.testing.assert_close(logits, expected)
    logits.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close([p.grad for p in some.parameters()], [p.grad for p in every.parameters()])


def test_gpt_scales_what_feeds_the_residual_stream():
    block = GptTask({"layers": 8}, {"tokenizer": "bytes"}).model().blocks[0]
    assert block.attention.qkv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert block.feed_forward.down.weight.std().item() == pytest.approx(0.005, rel=0.05)
    assert block.attention.out.bias is None and block.attention_norm.bias is None


@pytest.mark.parametrize("kind", [BertTask, GptTask])
def test_ffn_sets_the_feed_forward_width_and_fewer_kv_heads_are_refused(kind):
    models = [kind(MODEL | keys, {"tokenizer": "bytes"}).blank_model() for keys in ({}, {"ffn": 24})]
    assert [model.blocks[0].feed_forward.down.in_features for model in models] == [64, 24]
    with pytest.raises(InputError, match=r"model\.kv_heads=1, but a BERT or a GPT"):
        kind(MODEL | {"kv_heads": 1}, {"tokenizer": "bytes"}).blank_model()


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
        BertTask(MODEL | model, data).dataset("train")
