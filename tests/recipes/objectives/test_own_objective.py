"""A user's objective, against `transformers` on one reply at a time."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gacc.launcher.errors import InputError
from gacc.launcher.pipeline.split import split
from gacc.launcher.task.abilities import HasLengths, HasMetrics, Initialises, Scores, supports, traits
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from gacc.recipes.hf import HfTask
from gacc.recipes.llama import LlamaTask
from gacc.recipes.objectives import Causal, Objective, SingleLabel
from gacc.recipes.sft import sft
from gacc.recipes.task import TextTask
from tests import ranks
from tests.cli import gacc_forked, metrics
from tests.recipes.samples import first_batch, load_export, randomised
from tests.recipes.sft import jobs

transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[3] / "examples/own_objective"
OBJECTIVE = "examples.own_objective.equal_replies.EqualReplies"
TINY = {"layers": 2, "hidden": 16, "dropout": 0.0}
BYTES = {"tokenizer": "bytes", "seq_len": 8}


def mean_over_replies(model, tokenizer, rows):
    """The mean of each reply's mean loss, where every reply runs alone after its own prompt."""
    losses = []
    for messages in (row["messages"] for row in rows):
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            tokens = torch.tensor([tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"][:-1]])
            labels = tokens.masked_fill(torch.arange(tokens.size(1)) < len(prompt), -100)
            losses.append(model(input_ids=tokens, labels=labels, use_cache=False).loss)
    return torch.stack(losses).mean()


def their_curve(folder):
    """The losses of a plain run, and then its score."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    rows, held_out = ([*map(json.loads, (folder / name).open())] for name in ("train.jsonl", "eval.jsonl"))
    optimizer = torch.optim.SGD(model.parameters(), jobs.LR, jobs.MOMENTUM)
    curve = []
    for step in range(jobs.STEPS):
        optimizer.zero_grad()
        loss = mean_over_replies(model, tokenizer, rows[step * jobs.SIZE : (step + 1) * jobs.SIZE])
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return [*curve, mean_over_replies(model, tokenizer, held_out).item()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "target"),
    [("qwen3", "sft.LlamaSft"), ("qwen3", "sft.HfSft"), ("gemma3_text", "sft.sft"), ("gpt2", "gpt.GptTask")],
)
def test_the_example_gives_one_curve_in_every_layout(tmp_path, kind, target):
    jobs.write(tmp_path, kind)
    layouts = [{"accumulation.steps": 2}, {"sharding.stage": 3, "activation_checkpointing": True}]
    if target in ("sft.LlamaSft", "gpt.GptTask"):
        layouts.append({"pipeline.stages": 2, "accumulation.steps": 3})
    task = {"task._target_": f"gacc.recipes.{target}", "task.objective": OBJECTIVE}
    runs = [jobs.keys_of(tmp_path, packing=packing) | task | layout for packing in (True, False) for layout in layouts]
    expected = their_curve(tmp_path)
    results = ranks.train_each(2, runs)
    for keys, result in zip(runs, results, strict=True):
        assert result.column("loss") + result.column("eval_loss", "eval") == pytest.approx(expected, abs=1e-4), keys
        assert result.summary["packing"].startswith("off") != keys["task.data"]["packing"]
        assert result.column("accuracy", "eval") == pytest.approx(results[0].column("accuracy", "eval"))
        assert "perplexity" not in result.rows[-1]
        assert result.warnings == []


@pytest.mark.slow
def test_the_example_trains_an_adapter_that_resumes_and_exports(tmp_path):
    model = jobs.write(tmp_path / "model")
    keys = ["--config-dir", EXAMPLE, "+recipe=sft", "task.objective=equal_replies.EqualReplies", "lora.rank=2"]
    keys += [f"model.pretrained={model}", f"data.path={model}/train.jsonl", f"data.eval_path={model}/eval.jsonl"]
    keys += ["data.seq_len=256", "batch.size=4", "train.epochs=null", "optimizer.lr=0.05", "schedule=constant"]
    for command in (
        ["plan", *keys, "train.steps=2"],
        ["check", *keys, "train.steps=2"],
        ["train", *keys, "train.steps=2", "run.dir=run"],
        ["train", "run.dir=run", "train.steps=3", "launch.nproc=2", "pipeline.stages=2"],
        ["export", "run", "out"],
    ):
        done = gacc_forked(*command, cwd=tmp_path)
        assert done.status == 0, done.out + done.err
    held_out = [*map(json.loads, (model / "eval.jsonl").open())]
    score = mean_over_replies(*load_export(tmp_path / "out", "AutoModelForCausalLM"), held_out).item()
    assert metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(("kind", "has_head"), [("qwen3", True), ("gpt2", True), ("gemma3_text", False)])
def test_the_outputs_agree_with_each_other(tmp_path, kind, has_head):
    keys = jobs.keys_of(jobs.write(tmp_path, kind))
    task = sft(keys["task.model"], keys["task.data"])
    batch = first_batch(task)
    labels = batch["labels"].clone()
    labels[0] = -100
    outputs = task.backbone.outputs(task.model(), batch)
    expected = -F.cross_entropy(outputs.logits(), labels, reduction="none")
    torch.testing.assert_close(outputs.log_probs(labels), expected)
    torch.testing.assert_close(outputs.cross_entropy(labels), -expected.sum())
    assert torch.equal(outputs.argmax(), outputs.logits().argmax(-1))
    assert outputs.hidden.shape == (len(labels), 24)
    if has_head:
        torch.testing.assert_close(outputs.head(outputs.hidden), outputs.logits())
    else:
        with pytest.raises(InputError, match="soft cap"):
            outputs.head(outputs.hidden)


class Smoothed(Causal):
    def __init__(self, epsilon=0.1):
        self.epsilon = epsilon

    def loss(self, outputs, batch):
        logits = outputs.logits().flatten(0, 1)
        return F.cross_entropy(logits, batch["labels"].flatten(), reduction="sum", label_smoothing=self.epsilon)


class PerRow(Causal):
    def count(self, batch):
        return len(batch["tokens"])


class Unfinished(Objective):
    style = "causal"


class Misspelt(Causal):
    def extra_field(self, batch): ...


class OnlyU(Causal):
    """Leaves the head out of a micro-batch that has no label `u`."""

    def loss(self, outputs, batch):
        is_kept = batch["labels"] == ord("u")
        if not is_kept.any():
            return outputs.hidden.sum() * 0
        return -outputs.log_probs(batch["labels"])[is_kept].sum()


class Weighted(SingleLabel, nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("class_weights", torch.tensor([1.0, 2.0], device="cpu"))

    def extra_fields(self, batch):
        return {"weights": torch.tensor([self.class_weights[label] for label in batch["labels"].tolist()])}


def causal_with(**methods):
    return type("Mine", (Causal,), methods)()


def test_an_objective_takes_arguments():
    task = GptTask(TINY, BYTES, objective={"_target_": f"{__name__}.Smoothed", "epsilon": 0.0})
    plain = GptTask(TINY, BYTES)
    model = randomised(task.model())
    batch = first_batch(task)
    torch.testing.assert_close(task.loss(model, batch), plain.loss(model, batch))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("casual", "cannot be 'casual'. Valid: causal, chat, dpo, simpo, orpo, kto, or your own"),
        ("masked", "needs a masked model, and this recipe's is causal. Use \\+recipe=bert"),
        ("chat", "model.pretrained is not set"),
        ("absent.Objective", "cannot find absent"),
        ("pathlib.Path", "is no objective"),
        (f"{__name__}.Unfinished", "has no collate, loss, outline"),
        ({"_target_": f"{__name__}.Smoothed", "epsilom": 0.2}, "takes no argument epsilom"),
        ({"epsilon": 0.2}, "task.objective._target_=my_module"),
        (["causal"], "cannot be \\['causal'\\]"),
        (causal_with(loss=lambda self, logits: 0), r"has `loss\(logits\)`, and gacc calls `loss\(outputs, batch\)`"),
        (causal_with(metrics=lambda self, outputs: {}), r"gacc calls `metrics\(outputs, batch\)`"),
    ],
)
def test_a_bad_objective_is_refused(objective, message):
    with pytest.raises(InputError, match=message):
        GptTask(TINY, BYTES, objective=objective)


def test_the_scores_of_other_objectives_are_not_compared():
    objectives = [Causal(), Smoothed(0.1), Smoothed(0.2), PerRow()]
    tasks = [GptTask(TINY, BYTES, objective=objective) for objective in objectives]
    fingerprints = [task.eval_fingerprint() for task in tasks]
    assert len(set(fingerprints)) == len(objectives)
    assert fingerprints[0] == tasks[0].corpus.eval_fingerprint()
    assert fingerprints[1] == GptTask(TINY, BYTES, objective=Smoothed(0.1)).eval_fingerprint()


def test_a_misspelt_method_of_an_objective_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        GptTask(TINY, BYTES, objective=Misspelt())
    assert "Did you mean `extra_fields`?" in caplog.text


def test_half_of_predict_and_score_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        GptTask(TINY, BYTES, objective=causal_with(score=lambda self, rows: {}))
    assert "only one of `predict` and `score`" in caplog.text


@pytest.mark.parametrize(
    ("extra_fields", "message"),
    [
        (lambda self, batch: None, "returned NoneType"),
        (lambda self, batch: {"labels": batch["labels"] * 0}, "sets `labels`"),
        (lambda self, batch: {"mine": batch["labels"].fill_(-100)}, "sets `labels`"),
        (lambda self, batch: batch.update(tokens=batch["tokens"] * 0) or {}, "sets `tokens`"),
        (lambda self, batch: {"mask": batch["labels"] > 0}, "sets `mask`"),
    ],
)
def test_extra_fields_may_only_add(extra_fields, message):
    with pytest.raises(InputError, match=message):
        first_batch(GptTask(TINY, BYTES, objective=causal_with(extra_fields=extra_fields)))


def test_extra_fields_may_return_the_whole_batch():
    objective = causal_with(extra_fields=lambda self, batch: batch | {"mine": batch["labels"]})
    assert first_batch(GptTask(TINY, BYTES, objective=objective)).keys() == {"tokens", "labels", "mine"}


def test_extra_fields_may_read_the_labels_of_an_outline():
    task = classifier(TINY, BYTES, objective=Weighted())
    with torch.device("meta"):
        model, batch = task.outline(3)
    assert next(model.parameters()).is_meta
    assert batch["weights"].tolist() == [1.0] * 3


def test_an_objective_that_is_a_module_is_no_part_of_a_stage():
    task = classifier(TINY, BYTES, objective=Weighted())
    model = task.blank_model()
    assert split(task, model, 2).holders.keys() == dict(model.named_parameters()).keys()


@pytest.mark.slow
def test_stage_3_keeps_the_head_whole_only_for_an_objective_that_may_skip_it(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 10)
    data = BYTES | {"path": str(tmp_path / "text.txt")}
    keys = {"task._target_": "gacc.recipes.llama.LlamaTask", "task.model": TINY, "task.data": data}
    keys |= {"accumulation.micro_batch": 1}
    skips = keys | {"task.objective": f"{__name__}.OnlyU"}
    steady = keys | {"task.objective": f"{__name__}.Smoothed"}
    whole, sharded, other = ranks.train_each(2, [skips, skips | {"sharding.stage": 3}, steady | {"sharding.stage": 3}])
    assert any(whole.column("loss"))
    assert sharded.column("loss") == pytest.approx(whole.column("loss"))
    assert "matrices outside" not in sharded.summary["sharding"]
    assert "matrices outside" in other.summary["sharding"]


def test_an_objective_loses_only_what_its_overrides_make_untrue():
    def found(objective):
        task = LlamaTask(TINY, BYTES, objective=objective)
        return supports(task, Initialises), supports(task, HasMetrics), traits(task).perplexity, traits(task).replayable

    assert found(type("Renamed", (Causal,), {})()) == (True, True, True, True)
    assert found(Smoothed()) == (True, True, False, False)
    assert found(PerRow()) == (True, False, False, True)


@pytest.mark.parametrize("kind", [BertTask, GptTask, LlamaTask])
def test_an_empty_subclass_is_the_same_program(kind):
    parent = kind(TINY, BYTES)
    child = type("Mine", (kind,), {})(TINY, BYTES)
    assert traits(child) == traits(parent)
    for ability in Initialises, HasMetrics, Scores, HasLengths:
        assert supports(child, ability) == supports(parent, ability) == (ability in (Initialises, HasMetrics))


def test_a_subclass_may_set_a_trait_on_itself():
    task = GptTask(TINY, BYTES)
    task.pads = True
    assert traits(task).pads


def test_the_parts_must_fit():
    causal, labelled = GptTask(TINY, BYTES), classifier(TINY, BYTES)
    with pytest.raises(InputError, match="needs a causal corpus"):
        TextTask(causal.backbone, causal.objective, labelled.corpus)
    with pytest.raises(InputError, match="needs a causal model"):
        TextTask(labelled.backbone, causal.objective, causal.corpus)


def test_conversations_need_a_causal_transformers_model(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="this is a masked language model"):
        HfTask({"pretrained": str(tmp_path)}, {}, objective="chat")
