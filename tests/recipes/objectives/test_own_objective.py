"""A user's objective, against `transformers` on one reply at a time."""

import json
import logging
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from gacc.launcher.errors import InputError
from gacc.launcher.task.abilities import HasLengths, HasMetrics, Initialises, Scores, supports, traits
from gacc.recipes.bert import BertTask
from gacc.recipes.classify import classifier
from gacc.recipes.gpt import GptTask
from gacc.recipes.hf import HfTask
from gacc.recipes.llama import LlamaTask
from gacc.recipes.objectives import Causal, Objective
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


def test_an_objective_takes_arguments():
    task = GptTask(TINY, BYTES, objective={"_target_": f"{__name__}.Smoothed", "epsilon": 0.0})
    plain = GptTask(TINY, BYTES)
    model = randomised(task.model())
    batch = first_batch(task)
    torch.testing.assert_close(task.loss(model, batch), plain.loss(model, batch))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ("casual", "cannot be 'casual'. Valid: causal, chat, or your own"),
        ("masked", "needs a masked model, and this recipe's is causal. Use \\+recipe=bert"),
        ("chat", "model.pretrained is not set"),
        ("absent.Objective", "cannot find absent"),
        ("pathlib.Path", "is no objective"),
        (f"{__name__}.Unfinished", "has no collate, loss, outline"),
        ({"_target_": f"{__name__}.Smoothed", "epsilom": 0.2}, "takes no argument epsilom"),
    ],
)
def test_a_bad_objective_is_refused(objective, message):
    with pytest.raises(InputError, match=message):
        GptTask(TINY, BYTES, objective=objective)


def test_a_misspelt_method_of_an_objective_is_pointed_out(caplog):
    with caplog.at_level(logging.WARNING):
        GptTask(TINY, BYTES, objective=Misspelt())
    assert "Did you mean `extra_fields`?" in caplog.text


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
